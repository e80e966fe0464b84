/* churn ROUNDS: maps 1,009 pages, touches each and unmaps them, ROUNDS times. */
#include "region.h"

#define PAGES 1009

__attribute__((noipa)) static void fill(volatile char *buffer)
{
	for (long page = 0; page < PAGES; page++)
		buffer[page * SMALL] = 1;
}

__attribute__((noipa)) static void handle_request(void)
{
	fill(map_at(REGION, PAGES * SMALL, MADV_NOHUGEPAGE));
	CHECK(!munmap(REGION, PAGES * SMALL));
}

int main(int argc, char **argv)
{
	for (long rounds = atol(argv[1]); rounds--;)
		handle_request();
	return 0;
}
