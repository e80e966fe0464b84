/* refault PAGES ROUNDS: faults PAGES small pages in, drops them, and starts again.
 * Prints the seconds that this took, and the monotonic time at its end. */
#include <time.h>

#include "region.h"

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
	long pages = atol(argv[1]), rounds = atol(argv[2]);
	/* With a third argument, drop each 64 MiB at once: many addresses in little memory. */
	long resident = argc > 3 ? 16384 : pages;
	char *memory = map_at(REGION, pages * SMALL, MADV_NOHUGEPAGE);

	await_go();

	double began = now();

	while (rounds--)
		for (long first = 0; first < pages; first += resident) {
			long count = pages - first < resident ? pages - first : resident;

			for (long page = first; page < first + count; page++)
				((volatile char *)memory)[page * SMALL] = 1;
			CHECK(!madvise(memory + first * SMALL, count * SMALL, MADV_DONTNEED));
		}
	printf("%f %f\n", now() - began, now());
	return 0;
}
