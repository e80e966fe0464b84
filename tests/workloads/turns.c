/* turns FIRST SECOND: maps two files in turn at one address. It writes to pages 0-10 and 20-22 of
 * the first, and to pages 11-23 of the second. Then it moves 5 pages with mremap, and lingers. */
#include <fcntl.h>

#include "region.h"

static void use(const char *path)
{
	int fd = open(path, O_RDONLY);

	CHECK(mmap(REGION, 32 * SMALL, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_FIXED, fd, 0) == REGION);
}

static void touch(char *start, int first, int last)
{
	for (int page = first; page <= last; page++)
		((volatile char *)start)[page * SMALL] = 1;
}

int main(int argc, char **argv)
{
	char *far = REGION + (1L << 30);

	use(argv[1]);
	touch(REGION, 0, 10);
	touch(REGION, 20, 22);
	use(argv[2]);
	touch(REGION, 11, 23);
	CHECK(mremap(REGION + 27 * SMALL, 5 * SMALL, 5 * SMALL, MREMAP_MAYMOVE | MREMAP_FIXED, far) == far);
	touch(far, 0, 4);
	sleep(2);
	return 0;
}
