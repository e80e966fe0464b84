/* Faults in 101 small pages, 13 runs of 64K and 3 huge pages. With an argument, it then reads them
 * at random for ever; and the second huge page is mapped in small pages, though it stays one folio. */
#include "pin.h"
#include "region.h"

#define RUN (64L << 10)
#define APART (1L << 30)

int main(int argc, char **argv)
{
	struct {
		long size, count;
		int advice;
	} kinds[] = {{SMALL, 101, MADV_NOHUGEPAGE}, {RUN, 13, MADV_HUGEPAGE}, {HUGE, 3, MADV_HUGEPAGE}};

	if (argc == 1)
		await_go();
	for (int kind = 0; kind < 3; kind++) {
		long size = kinds[kind].size;
		volatile char *start = map_at(REGION + kind * APART, size * kinds[kind].count, kinds[kind].advice);

		for (long at = 0; at < kinds[kind].count; at++)
			start[at * size + at * SMALL % size] = 1;
	}
	if (argc == 1)
		return 0;
	CHECK(!mprotect(REGION + 2 * APART + HUGE, SMALL, PROT_READ));
	for (int kind = 0; kind < 3; kind++)
		pin(REGION + kind * APART, kinds[kind].size * kinds[kind].count);
	await_go();
	for (uint64_t x = 1;;) {
		x = x * 6364136223846793005 + 1442695040888963407;

		int kind = (x >> 20) % 3;

		(void)*(volatile char *)(REGION + kind * APART + (x >> 33) % (kinds[kind].size * kinds[kind].count));
	}
}
