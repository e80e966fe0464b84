/* What the application-like C++ programs add to on_demand.h: a heap inside the measured data.
 *
 * A container whose depth grows with its size is built as many small ones, of which each step picks
 * one at random. A step is then the same instructions at every size.
 */
#pragma once

#include <new>

#include "on_demand.h"

#define CALLED __attribute__((noipa)) static
#define STEPS (1L << 12)

static u64 heap_used;

void *operator new(size_t size)
{
	size = (size + 15) & ~15UL;
	heap_used += size;
	CHECK(heap_used <= bytes);
	return data + heap_used - size;
}

void operator delete(void *) noexcept {}
void operator delete(void *, size_t) noexcept {}

static inline u64 next_random(void)
{
	return seed = xorshift(seed);
}

/* A random number below `limit`, with no division. */
static inline u64 pick(u64 limit)
{
	return (next_random() >> 32) * limit >> 32;
}

template <typename Item> static inline Item *items(void)
{
	return (Item *)data;
}

template <typename Item> static inline u64 count_of(void)
{
	return bytes / sizeof(Item);
}

template <typename Item> static inline Item &random_item(void)
{
	return items<Item>()[pick(count_of<Item>())];
}

static inline void random_bytes(void)
{
	for (u64 i = 0; i < count_of<u64>(); i++)
		items<u64>()[i] = next_random();
}

/* Makes a loop of a function that takes one step. */
template <u64 (*step)(void)> LOOP repeat(void)
{
	u64 total = 0;

	for (long i = 0; i < STEPS; i++)
		total += step();
	sink = total;
	return STEPS;
}
