/* remaps FIRST SECOND: moves, grows and shrinks mappings with mremap, each time onto addresses that
 * a mapping of SECOND has just left. It writes to each result, and prints the address, the
 * length, and the name that the kernel gives the mapping. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

#include "region.h"

#define RW (PROT_READ | PROT_WRITE)
#define MOVE (MREMAP_MAYMOVE | MREMAP_FIXED)
#define ANON (MAP_PRIVATE | MAP_ANONYMOUS)

static int first, second;

static char *map(char *at, int pages, int flags, int fd, int page)
{
	char *start = mmap(at, pages * SMALL, RW, flags | (at ? MAP_FIXED : 0), fd, page * SMALL);

	CHECK(start != MAP_FAILED);
	return start;
}

/* Returns free addresses, of which the last that perf heard is that they map SECOND. */
static char *vacated(void)
{
	static int used;
	char *start = map(REGION + used++ * HUGE, 64, MAP_PRIVATE, second, 0);

	CHECK(munmap(start, 64 * SMALL) == 0);
	return start;
}

static void report(const char *what, char *address)
{
	char line[4096], name[4096];
	unsigned long start, end, offset, at = (unsigned long)address;
	FILE *maps = fopen("/proc/self/maps", "r");

	*(volatile char *)address = 1;
	while (fgets(line, sizeof(line), maps)) {
		strcpy(name, "anon");
		sscanf(line, "%lx-%lx %*s %lx %*s %*s %s", &start, &end, &offset, name);
		if (start <= at && at < end)
			printf("%s %lu %lu %lu %s\n", what, at, end, offset + at - start, name);
	}
	fclose(maps);
	fflush(stdout);
}

static char *remap(char *old, int pages, int new_pages, int flags, char *to)
{
	char *start = mremap(old, pages * SMALL, new_pages * SMALL, flags, to);

	CHECK(start != MAP_FAILED);
	return start;
}

int main(int argc, char **argv)
{
	char *old, *to;

	first = open(argv[1], O_RDWR);
	second = open(argv[2], O_RDWR);

	report("fixed", remap(map(0, 8, ANON, -1, 0), 8, 8, MOVE, vacated()));
	report("grown", remap(map(vacated(), 8, ANON, -1, 0), 8, 32, 0, 0) + 20 * SMALL);
	report("shrunk", remap(map(vacated(), 32, ANON, -1, 0), 32, 8, 0, 0));

	old = map(0, 16, MAP_SHARED, first, 3);
	report("file", remap(old + 4 * SMALL, 4, 24, MOVE, vacated()) + 9 * SMALL);
	old = map(vacated(), 4, MAP_SHARED, first, 5);
	report("file_grown", remap(old, 4, 16, 0, 0) + 10 * SMALL);
	old = map(0, 8, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	report("shared", remap(old, 8, 8, MOVE, vacated()) + SMALL);
	report("duplicate", remap(map(0, 8, MAP_SHARED, first, 7), 0, 8, MREMAP_MAYMOVE, 0) + SMALL);

	to = map(vacated(), 32, MAP_PRIVATE, second, 0);
	report("inside", remap(map(0, 8, MAP_SHARED, first, 1), 8, 8, MOVE, to + 8 * SMALL));
	report("beside", to + 20 * SMALL);

	/* It cannot grow in place, so the kernel chooses the place: the gap that SECOND just left. */
	old = map(vacated(), 16, MAP_SHARED, first, 2);
	to = map(0, 300, MAP_PRIVATE, second, 0);
	CHECK(munmap(to, 300 * SMALL) == 0);
	report("moved", remap(old, 8, 300, MREMAP_MAYMOVE, 0) + 40 * SMALL);

	old = map(0, 8, MAP_SHARED, first, 11);
	to = vacated();
	if (!fork()) {
		report("inherited", remap(old, 8, 8, MOVE, to) + 2 * SMALL);
		return 0;
	}
	wait(0);
	return 0;
}
