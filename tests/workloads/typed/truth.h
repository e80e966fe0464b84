/* A program here prints where its objects and their members are, so that a sample's address alone
 * gives its true member. tests/support/known_types.py reads the lines. The one argument is the CPU time that
 * each of its loops gets, in milliseconds. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define APART __attribute__((noinline))

#define MEMBER_AS(type, member, path) \
	printf("member %s %s %zu %zu\n", #type, path, (size_t)&((type *)4096)->member - 4096, \
	       sizeof(((type *)0)->member))
#define MEMBER(type, member) MEMBER_AS(type, member, "." #member)
#define ARRAY(type, member) MEMBER_AS(type, member, "." #member "[]")
#define BYTES(type, path, offset, size) printf("member %s %s %d %d\n", #type, path, offset, size)
#define PLAIN(type) printf("member %s - 0 %zu\n", #type, sizeof(type))
#define OBJECTS(type, start, count) \
	printf("objects %s %zu %zu %zu\n", #type, (size_t)(start), (size_t)(count), sizeof(type))

static volatile long sink;
static uint64_t seed = 88172645463325252ULL;

static inline uint64_t draw(void)
{
	seed ^= seed << 13;
	seed ^= seed >> 7;
	return seed ^= seed << 17;
}

static inline long milliseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

#define REPEAT(work) \
	for (long end = milliseconds() + atol(argv[argc - 1]); milliseconds() < end;) \
	sink = sink + (long)(work)
