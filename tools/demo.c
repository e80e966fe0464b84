/* The workload of tools/demo: equal numbers of random reads from a table on small pages and from
 * one on huge pages. usage: demo [ROUNDS] */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define SLOTS (1 << 25) /* 256 MiB, far past any cache and TLB */
#define READS (1 << 18)
#define HUGE_PAGE (2 << 20)
#define OWN_SYMBOL __attribute__((noipa))

uint64_t table_on_4k_pages[SLOTS] __attribute__((aligned(HUGE_PAGE)));
uint64_t table_on_2m_pages[SLOTS] __attribute__((aligned(HUGE_PAGE)));

/* Each read picks the next slot, so that the CPU cannot overlap them. */
static inline __attribute__((always_inline)) uint64_t walk(const uint64_t *table, uint64_t state)
{
	for (int i = 0; i < READS; i++)
		state = (state + table[(state >> 32) % SLOTS]) * 6364136223846793005;
	return state;
}

OWN_SYMBOL uint64_t walk_small_pages(uint64_t state)
{
	return walk(table_on_4k_pages, state);
}

OWN_SYMBOL uint64_t walk_huge_pages(uint64_t state)
{
	return walk(table_on_2m_pages, state);
}

int main(int argc, char **argv)
{
	uint64_t state = 0;

	madvise(table_on_4k_pages, sizeof(table_on_4k_pages), MADV_NOHUGEPAGE);
	madvise(table_on_2m_pages, sizeof(table_on_2m_pages), MADV_HUGEPAGE);
	memset(table_on_4k_pages, 1, sizeof(table_on_4k_pages));
	memset(table_on_2m_pages, 1, sizeof(table_on_2m_pages));
	for (int rounds = argc > 1 ? atoi(argv[1]) : 30; rounds > 0; rounds--)
		state = walk_huge_pages(walk_small_pages(state));
	return 0;
}
