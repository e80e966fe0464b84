/* Touches 5 small, 3 transparent huge and 2 hugetlb pages; and a 1 GiB one with an argument. */
#include "region.h"

static void touch(char *start, long size, int count, int hugetlb_shift)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_HUGETLB | hugetlb_shift << 26;

	if (hugetlb_shift)
		CHECK(mmap(start, size * count, PROT_READ | PROT_WRITE, flags, -1, 0) == start);
	else
		map_at(start, size * count, size == HUGE ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	for (long page = 0; page < count; page++)
		((volatile char *)start)[page * size + size / 2 + 8] = 1;
}

int main(int argc, char **argv)
{
	await_go();
	touch(REGION, SMALL, 5, 0);
	touch(REGION + (1L << 30), HUGE, 3, 0);
	touch(REGION + (2L << 30), HUGE, 2, 21);
	if (argc > 1)
		touch(REGION + (3L << 30), 1L << 30, 1, 30);
	return 0;
}
