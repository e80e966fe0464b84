/* Each marked line causes 64 page faults, in code that is not its own. */
#include <emmintrin.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGES 64
static volatile size_t size = PAGES * 4096;
static char text[PAGES * 4096];

static char *fresh(void)
{
	return mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
}

__attribute__((noinline)) int copy_text(char *to)
{
	memcpy(to, text, size); /* MARK copy_text */
	return to[9];
}

static inline void clear_vector(char *at)
{
	_mm_stream_si128((__m128i *)at, _mm_setzero_si128()); /* MARK clear_vector */
}

__attribute__((noinline)) void clear_all(char *to)
{
	for (size_t at = 0; at < size; at += 4096)
		clear_vector(to + at);
}

int main(void)
{
	clear_all(fresh());
	return copy_text(fresh());
}
