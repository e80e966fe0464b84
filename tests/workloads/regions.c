/* regions ROUNDS [fixed]: random loads from two regions, beside a third that is only filled.
 * The first is on small pages unless `fixed`, and adjoins the cold one in a single mapping.
 * Prints the nanoseconds of CPU time that a load from the first took. */
#include <string.h>
#include <time.h>

#include "pin.h"
#include "region.h"

#define SIZE (256L << 20)
#define STEPS 100000

static inline uint64_t random_loads(const uint64_t *words, uint64_t x)
{
	uint64_t sum = 0;

	for (int i = 0; i < STEPS; i++) {
		x = x * 6364136223846793005 + 1442695040888963407;
		sum += words[(x >> 32) % (SIZE / 8)];
	}
	return x + sum;
}

__attribute__((noipa)) static uint64_t probe_table(const void *table, uint64_t x)
{
	return random_loads(table, x);
}

__attribute__((noipa)) static uint64_t probe_cache(const void *cache, uint64_t x)
{
	return random_loads(cache, x);
}

static double cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv)
{
	char *table = map_at(REGION, 2 * SIZE, MADV_NOHUGEPAGE);
	char *cache = map_at(REGION + 4 * SIZE, SIZE, MADV_HUGEPAGE);
	long rounds = atol(argv[1]);
	uint64_t x = 1;
	double spent = 0;

	if (argc > 2)
		CHECK(!madvise(table, SIZE, MADV_HUGEPAGE));
	memset(table, 1, 2 * SIZE);
	memset(cache, 1, SIZE);
	pin(table, SIZE);
	pin(cache, SIZE);
	await_go();
	for (long round = 0; round < rounds; round++) {
		spent -= cpu_time();
		x = probe_table(table, x);
		spent += cpu_time();
		x = probe_cache(cache, x);
	}
	printf("%.2f ns a load\n", spent / rounds / STEPS);
	return 0;
}
