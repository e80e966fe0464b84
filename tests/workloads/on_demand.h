/* The frame of a program that runs one loop on demand: PROGRAM LOOP BYTES 4K|2M|any.
 *
 * It prepares BYTES of data and says "ready". For each line of input, a number of milliseconds, it
 * runs the loop for that much CPU time, and prints the steps that it made and their nanoseconds.
 * A step is the same instructions at every size, so the times of two sizes can be compared.
 */
#pragma once

#include <string.h>
#include <time.h>

#include "region.h"

#define LOOP __attribute__((noinline)) static long
#define LINE 64

typedef uint64_t u64;
typedef uint32_t u32;

struct loop {
	const char *name;
	void (*prepare)(void);
	long (*run)(void); /* returns the steps that it made */
};

static char *data;
static u64 bytes; /* a power of two */
static u64 seed = 88172645463325252;
static volatile u64 sink;

static inline u64 xorshift(u64 x)
{
	x ^= x << 13;
	x ^= x >> 7;
	return x ^ x << 17;
}

static inline u64 random_below(u64 limit)
{
	seed = xorshift(seed);
	return (seed >> 11) % limit;
}

/* The numbers below `count`, in random order. The caller frees them. */
static inline u32 *shuffled(u64 count)
{
	u32 *order = (u32 *)calloc(count, sizeof(*order));

	for (u64 i = 0; i < count; i++) {
		u64 other = random_below(i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

/* Link blocks of `size` bytes into one cycle in random order, by their first words. */
static inline void link_blocks(char *start, u64 length, u64 size)
{
	u64 count = length / size;
	u32 *order = shuffled(count);

	for (u64 i = 0; i < count; i++)
		*(char **)(start + order[i] * size) = start + order[(i + 1) % count] * size;
	free(order);
}

static inline long cpu_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000L + now.tv_nsec;
}

static inline int serve(const struct loop *loop, int argc, char **argv)
{
	long milliseconds;

	if (argc == 1) {
		for (; loop->name; loop++)
			puts(loop->name);
		return 0;
	}
	while (loop->name && strcmp(loop->name, argv[1]))
		loop++;
	CHECK(argc == 4 && loop->name);
	bytes = atol(argv[2]);
	int advice = strcmp(argv[3], "2M") ? MADV_NOHUGEPAGE : MADV_HUGEPAGE;

	data = map_at(REGION, (bytes + HUGE - 1) / HUGE * HUGE,
		      strcmp(argv[3], "any") ? advice : MADV_NORMAL);
	memset(data, 1, bytes);
	if (loop->prepare)
		loop->prepare();
	setlinebuf(stdout);
	puts("ready");
	while (scanf("%ld", &milliseconds) == 1) {
		long began = cpu_ns(), steps = 0, spent;

		do
			steps += loop->run();
		while ((spent = cpu_ns() - began) < milliseconds * 1000000);
		printf("%ld %ld\n", steps, spent);
	}
	return 0;
}
