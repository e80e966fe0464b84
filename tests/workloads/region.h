/* Memory at a fixed address, so that a test can tell its faults from the C library's by a filter. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define REGION ((char *)0x100000000000)
#define SMALL 4096L
#define HUGE (2L << 20)

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			perror(#condition); \
			exit(1); \
		} \
	} while (0)

static inline char *map_at(char *address, long size, int advice)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;

	CHECK(mmap(address, size, PROT_READ | PROT_WRITE, flags, -1, 0) == address);
	CHECK(!madvise(address, size, advice));
	return address;
}

/* Say "ready", then wait for a line or the end of stdin. */
static inline void await_go(void)
{
	char byte;

	CHECK(write(1, "ready\n", 6) == 6);
	while (read(0, &byte, 1) == 1 && byte != '\n')
		;
}
