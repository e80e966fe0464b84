/* halves SECONDS: two pointer chains take turns of equal CPU time. One fits the first-level cache,
 * and the other no cache at all. It writes a line to stderr once they are built. */
#include <stdio.h>
#include <time.h>

#include "region.h"

#define LINE 64
#define TURN (CLOCKS_PER_SEC / 50)

/* Links the lines in the order of a full-period congruential generator. */
static void **chain(char *start, long size)
{
	long lines = size / LINE;

	map_at(start, size, MADV_HUGEPAGE);
	for (long at = 0; at < lines; at++)
		*(void **)(start + at * LINE) = start + (at * 1664525 + 1013904223) % lines * LINE;
	return (void **)start;
}

#define WALK(name) \
	__attribute__((noipa)) static void **name(void **at) \
	{ \
		for (clock_t began = clock(); clock() - began < TURN;) \
			for (int i = 0; i < 20000; i++) \
				at = *(void *volatile *)at; \
		return at; \
	}

WALK(near)
WALK(far)

int main(int argc, char **argv)
{
	void **small = chain(REGION, 8 << 10), **large = chain(REGION + (1L << 30), 512 << 20);

	fputs("ready\n", stderr);
	for (clock_t began = clock(); clock() - began < atol(argv[1]) * CLOCKS_PER_SEC;) {
		small = near(small);
		large = far(large);
	}
}
