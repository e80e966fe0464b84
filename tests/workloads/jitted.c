/* jitted: runs code that it made, which touches 23 pages. x86-64 only.
 * With an argument, it first writes that as the code's name in /tmp/perf-PID.map. */
#include <string.h>

#include "region.h"

int main(int argc, char **argv)
{
	static const unsigned char store_and_return[] = {0xc6, 0x07, 0x01, 0xc3};
	char *memory = map_at(REGION, 23 * SMALL, MADV_NOHUGEPAGE), *code = REGION - HUGE, path[64];

	memcpy(map_at(code, SMALL, MADV_NORMAL), store_and_return, 4);
	CHECK(!mprotect(code, SMALL, PROT_READ | PROT_EXEC));
	if (argc > 1) {
		sprintf(path, "/tmp/perf-%d.map", getpid());

		FILE *map = fopen(path, "w");

		fprintf(map, "%lx 4 an older name\n%lx 4 %s\n", (long)code, (long)code, argv[1]);
		fclose(map);
	}
	await_go();
	for (int page = 0; page < 23; page++)
		((void (*)(char *))code)(memory + page * SMALL);
	return 0;
}
