/* Adds to random counters of a large table. The misses overlap, so page walks limit the speed. */
#include <sys/mman.h>

#include "../driver.h"

#define COUNTERS (1L << 26)

static uint64_t *counters;

static void prepare(void)
{
	counters = aligned_alloc(2 << 20, COUNTERS * sizeof(*counters));
	madvise(counters, COUNTERS * sizeof(*counters), AFTER ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	memset(counters, 1, COUNTERS * sizeof(*counters));
}

static uint64_t pass(void)
{
	for (int i = 0; i < 3000000; i++)
		counters[next_random() % COUNTERS]++; // expect: huge_pages
	return counters[0];
}
