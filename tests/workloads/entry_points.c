/* Calls an allocator's entry points by name, and takes one page fault in each block.
 *
 * usage: entry_points LIBRARY CALL...
 *
 * A call is NAME:ARGUMENTS:FREE. The letters of the arguments are s for the size, n for a count of
 * 2, a for an alignment, 0 for zero, p for the latest block, r for its address, h for a heap of
 * mimalloc's, and t for a string. Call number i asks for BASE + 64 * i bytes. Unless FREE is empty,
 * that function then frees the block, and the page is touched again.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#define APART __attribute__((noipa))
#define BASE (5 * 4096)

typedef uintptr_t function(uintptr_t, uintptr_t, uintptr_t, uintptr_t);
static uintptr_t block, heap;
static char text[2 * BASE];

APART void touch_live(volatile char *page) { *page; }
APART void touch_freed(volatile char *page) { *page; }

APART void make_block(function *allocate, const char *letters, size_t size)
{
	uintptr_t values[4] = {}, result;

	memset(text, 'x', size - 1);
	text[size - 1] = 0;
	for (int i = 0; letters[i]; i++) {
		uintptr_t choices[] = {strchr(letters, 'n') ? size / 2 : size, 2, 64, 0, block,
				       (uintptr_t)&block, heap, (uintptr_t)text};

		values[i] = choices[strcspn("sna0prht", (char[]){letters[i], 0})];
	}
	result = allocate(values[0], values[1], values[2], values[3]);
	if (!strchr(letters, 'r'))
		block = result;
}

int main(int argc, char **argv)
{
	void *library = dlopen(argv[1], RTLD_NOW);
	function *new_heap = dlsym(library, "mi_heap_new");

	heap = new_heap ? new_heap(0, 0, 0, 0) : 0;
	for (int i = 2; i < argc; i++) {
		char *name = strsep(&argv[i], ":"), *letters = strsep(&argv[i], ":"), *page;

		make_block(dlsym(library, name), letters, BASE + 64 * (i - 2));
		page = (char *)(block + 2 * 4096 & -4096);
		madvise(page, 4096, MADV_DONTNEED);
		touch_live(page);
		if (*argv[i]) {
			uintptr_t freed = strstr(argv[i], "heap") ? heap : block;

			((function *)dlsym(library, argv[i]))(freed, 0, 0, 0);
			madvise(page, 4096, MADV_DONTNEED);
			mprotect(page, 4096, PROT_READ | PROT_WRITE); /* It may have been decommitted. */
			touch_freed(page);
			block = 0;
		}
	}
}
