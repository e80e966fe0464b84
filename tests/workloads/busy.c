/* busy NAME [light]: until killed, spends a quarter of its time on small pages and the rest on
 * huge ones, two thirds of that in hammer() on one page. With `light` it mostly sleeps. */
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#include "pin.h"
#include "region.h"

#define SIZE (32L << 20)
#define ON_HUGE (REGION + (1L << 30))
#define HOT_PAGE (ON_HUGE + 5 * HUGE)

static uint64_t x = 1;

static inline void add_at_random(char *start, long size)
{
	for (int i = 0; i < 2000; i++) {
		x = x * 6364136223846793005 + 1442695040888963407;
		__atomic_fetch_add(start + (x >> 32) % size, 1, __ATOMIC_SEQ_CST);
	}
}

__attribute__((noipa)) static void roam(char *start)
{
	add_at_random(start, SIZE);
}

__attribute__((noipa)) static void hammer(char *page)
{
	add_at_random(page, HUGE);
}

static void spend(long microseconds, void (*work)(char *), char *where)
{
	for (clock_t end = clock() + microseconds; clock() < end;)
		work(where);
}

int main(int argc, char **argv)
{
	CHECK(!prctl(PR_SET_NAME, argv[1]));
	memset(map_at(REGION, SIZE, MADV_NOHUGEPAGE), 1, SIZE);
	memset(map_at(ON_HUGE, SIZE, MADV_HUGEPAGE), 1, SIZE);
	pin(REGION, SIZE);
	pin(ON_HUGE, SIZE);
	CHECK(write(1, "ready\n", 6) == 6);
	for (;;) {
		spend(5000, roam, REGION);
		spend(5000, roam, ON_HUGE);
		spend(10000, hammer, HOT_PAGE);
		if (argc > 2)
			usleep(150000);
	}
}
