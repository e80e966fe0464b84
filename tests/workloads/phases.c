/* Ways of using memory that time themselves, each on a region of its own.
 *
 * usage: phases SECONDS PHASE...
 * Prints "ready" once the regions are filled, waits for a line, then runs each phase for SECONDS
 * of CPU time and prints "PHASE START END NANOSECONDS ROUNDS".
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define MIB (1UL << 20)
#define SIZE (256 * MIB)
#define WORDS (SIZE / 8)
#define STEPS 100000
#define PHASE __attribute__((noinline)) static uint64_t

struct node {
	struct node *next;
	uint64_t key, padding[6];
};

static uint64_t next_random(uint64_t x)
{
	x ^= x << 13;
	x ^= x >> 7;
	return x ^ x << 17;
}

/* Each phase does a few milliseconds of work. It is given what it last returned, at first 1. */

PHASE loads(void *region, uint64_t x)
{
	uint64_t *words = region, sum = 0;

	for (int i = 0; i < STEPS; i++)
		sum += words[(x = next_random(x)) % WORDS];
	return x + sum;
}

PHASE stores(void *region, uint64_t x)
{
	uint64_t *words = region;

	for (int i = 0; i < STEPS; i++) {
		x = next_random(x);
		words[x % WORDS] = x;
	}
	return x;
}

PHASE sum(void *region, uint64_t total)
{
	uint64_t *words = region;

	for (size_t i = 0; i < WORDS; i++)
		total += words[i];
	return total;
}

PHASE copy(void *region, uint64_t x)
{
	memcpy((char *)region + SIZE / 2, region, SIZE / 2);
	return x;
}

PHASE pointers(void *region, uint64_t at)
{
	struct node *node = (struct node *)region + at;

	for (int i = 0; i < STEPS; i++)
		node = node->next;
	return node - (struct node *)region;
}

PHASE indices(void *region, uint64_t start)
{
	uint32_t *next = region, at = start;

	for (int i = 0; i < STEPS; i++)
		at = next[at];
	return at;
}

PHASE search(void *region, uint64_t at)
{
	struct node *node = (struct node *)region + at;
	uint64_t key = (node->key + STEPS) % (SIZE / sizeof(*node));

	while (node && node->key != key)
		node = node->next;
	return node - (struct node *)region;
}

PHASE arithmetic(void *region, uint64_t x)
{
	for (int i = 0; i < 10 * STEPS; i++)
		x = next_random(x) * 5 + i;
	return x;
}

/* Nine loads in ten go to the 16 MiB that start 1 GiB into 4 GiB. */
PHASE hot_block(void *region, uint64_t x)
{
	uint64_t *words = region, sum = 0;

	for (int i = 0; i < STEPS; i++) {
		x = next_random(x);
		sum += words[i % 10 ? 128 * MIB + x % (2 * MIB) : x % (512 * MIB)];
	}
	return x + sum;
}

/* One cycle through all of `count` places, a power of two, in an order that defeats prefetching. */
static size_t after(size_t place, size_t count)
{
	return (place * 1664525 + 1013904223) % count;
}

static void link_nodes(void *region)
{
	struct node *nodes = region;
	size_t count = SIZE / sizeof(*nodes);

	for (size_t key = 0, at = 0; key < count; key++, at = after(at, count))
		nodes[at] = (struct node){&nodes[after(at, count)], key};
}

static void link_indices(void *region)
{
	for (size_t at = 0; at < SIZE / 4; at++)
		((uint32_t *)region)[at] = after(at, SIZE / 4);
}

static struct phase {
	const char *name;
	uint64_t (*run)(void *, uint64_t);
	size_t size;
	int advice;
	void (*fill)(void *);
	char *region;
} phases[] = {
	{"loads_4k", loads, SIZE, MADV_NOHUGEPAGE},
	{"loads_2m", loads, SIZE, MADV_HUGEPAGE},
	{"stores", stores, SIZE, MADV_NOHUGEPAGE},
	{"sum", sum, SIZE, MADV_HUGEPAGE},
	{"memcpy", copy, SIZE, MADV_HUGEPAGE},
	{"pointers", pointers, SIZE, MADV_HUGEPAGE, link_nodes},
	{"indices", indices, SIZE, MADV_HUGEPAGE, link_indices},
	{"search", search, SIZE, MADV_HUGEPAGE, link_nodes},
	{"arithmetic", arithmetic, 2 * MIB, MADV_NOHUGEPAGE},
	{"hot_block", hot_block, 4096 * MIB, MADV_HUGEPAGE},
};

static struct phase *named(const char *name)
{
	for (size_t i = 0; i < sizeof(phases) / sizeof(*phases); i++)
		if (!strcmp(phases[i].name, name))
			return &phases[i];
	exit(2);
}

static uint64_t cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * 1000000000UL + now.tv_nsec;
}

int main(int argc, char **argv)
{
	for (int i = 2; i < argc; i++) {
		struct phase *phase = named(argv[i]);
		char *start = mmap(NULL, phase->size + 2 * MIB, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (start == MAP_FAILED)
			return 1;
		phase->region = start + -(uintptr_t)start % (2 * MIB);
		madvise(phase->region, phase->size, phase->advice);
		memset(phase->region, 1, phase->size);
		if (phase->fill)
			phase->fill(phase->region);
	}
	setlinebuf(stdout);
	puts("ready");
	getchar();
	for (int i = 2; i < argc; i++) {
		struct phase *phase = named(argv[i]);
		uint64_t began = cpu_time(), state = 1, rounds = 0;

		for (; cpu_time() - began < atof(argv[1]) * 1e9; rounds++)
			state = phase->run(phase->region, state);
		printf("%s %p %p %lu %lu\n", phase->name, phase->region, phase->region + phase->size,
		       cpu_time() - began, rounds);
	}
	return 0;
}
