/* Adds up the size of each file. Files grew at the same time, so their lists of extents are scattered. */
#include "../driver.h"

#define FILES 2000
#define EXTENTS 2000000

struct extent {
	uint64_t first_block, blocks;
#if !AFTER
	struct extent *next;
#endif
};

static struct file {
	struct extent *extents;
	size_t count, capacity;
} files[FILES];

static void add_extent(struct file *file, uint64_t first_block, uint64_t blocks)
{
#if AFTER
	if (file->count == file->capacity) {
		file->capacity = 2 * file->capacity + 4;
		file->extents = realloc(file->extents, file->capacity * sizeof(struct extent));
	}
	file->extents[file->count++] = (struct extent){ first_block, blocks };
#else
	struct extent *extent = malloc(sizeof(*extent));

	*extent = (struct extent){ first_block, blocks, file->extents };
	file->extents = extent;
#endif
}

static void prepare(void)
{
	for (uint64_t i = 0; i < EXTENTS; i++)
		add_extent(&files[next_random() % FILES], i * 64, 1 + i % 61);
}

static uint64_t blocks_used(const struct file *file)
{
	uint64_t blocks = 0;

#if AFTER
	for (size_t i = 0; i < file->count; i++)
		blocks += file->extents[i].blocks;
#else
	for (struct extent *e = file->extents; e; e = e->next) // expect: pointer_chasing
		blocks += e->blocks; // expect: pointer_chasing
#endif
	return blocks;
}

static uint64_t pass(void)
{
	uint64_t largest = 0;

	for (int i = 0; i < FILES; i++) {
		uint64_t blocks = blocks_used(&files[i]);

		if (blocks > largest)
			largest = blocks;
	}
	return largest;
}
