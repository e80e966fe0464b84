/* hostile FILE: runs FILE's first bytes as code, and generated code, each of which touches pages
 * of the fixed region: 11 from the file, and 13 from REGION + 2 MiB. */
#include <fcntl.h>
#include <string.h>

#include "region.h"

int main(int argc, char **argv)
{
	unsigned char store[] = {0xc6, 0x07, 0x01, 0xc3}; /* movb $1, (%rdi); ret */
	char *memory = map_at(REGION, 2 * HUGE, MADV_NOHUGEPAGE), *generated = memory + HUGE;
	int file = open(argv[1], O_RDONLY);

	await_go();

	char *mapped = mmap(NULL, SMALL, 7, MAP_PRIVATE, file, 0);

	CHECK(mapped != MAP_FAILED && !mprotect(generated, SMALL, 7));
	memcpy(mapped, store, sizeof(store));
	memcpy(generated, store, sizeof(store));
	for (int page = 0; page < 24; page++)
		((void (*)(char *))(page < 11 ? mapped : generated))(memory + page * SMALL);
	usleep(200000);
	return 0;
}
