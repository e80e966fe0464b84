/* Reads 32 MB at random, and replaces that memory with other addresses seven times.
 *
 * usage: relocating mremap|munmap|madvise|fork
 */
#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SIZE (32UL << 20)
#define TURNS 8

volatile unsigned long sink;

static void use(unsigned long *table)
{
	unsigned long state = 1;

	memset(table, 1, SIZE);
	for (clock_t end = clock() + CLOCKS_PER_SEC / 5; clock() < end;)
		for (int i = 0; i < 20000; i++)
			state = state * 6364136223846793005 + 1 + table[(state >> 30) % (SIZE / 8)];
	sink = state;
}

int main(int argc, char **argv)
{
	const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, access = PROT_READ | PROT_WRITE;
	const char *how = argv[argc - 1];
	int is_one_mapping = !strcmp(how, "madvise") || !strcmp(how, "fork");
	char *space = mmap(0, 2 * TURNS * SIZE, is_one_mapping ? access : PROT_NONE, flags, -1, 0);

	for (int turn = 0; turn < TURNS; turn++) {
		void *place = space + 2 * turn * SIZE;

		if (!strcmp(how, "fork")) {
			if (!fork()) {
				use((void *)space);
				_exit(0);
			}
			wait(0);
			continue;
		}
		if (!strcmp(how, "mremap") && turn)
			mremap(place - 2 * SIZE, SIZE, SIZE, MREMAP_MAYMOVE | MREMAP_FIXED, place);
		else if (!is_one_mapping)
			mmap(place, SIZE, access, flags | MAP_FIXED, -1, 0);
		use(place);
		if (!strcmp(how, "munmap"))
			munmap(place, SIZE);
		if (!strcmp(how, "madvise"))
			madvise(place, SIZE, MADV_DONTNEED);
	}
	return 0;
}
