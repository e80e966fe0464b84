/* main for a program in C or C++. For each line of input, it runs that many passes and prints the
 * checksum of the last. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void prepare(void);
__attribute__((noinline)) static uint64_t pass(void);

static inline uint64_t next_random(void)
{
	static uint64_t state = 88172645463325252;

	state ^= state << 13;
	state ^= state >> 7;
	return state ^= state << 17;
}

int main(void)
{
	uint64_t (*volatile run)(void) = pass; /* This keeps passes from being merged. */

	prepare();
	for (int passes; scanf("%d", &passes) == 1; fflush(stdout)) {
		uint64_t checksum = 0;

		while (passes--)
			checksum = run();
		printf("%llu\n", (unsigned long long)checksum);
	}
	return 0;
}
