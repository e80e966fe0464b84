/* operands thread|rewrite: slow accesses whose addresses are known.
 * thread: adds to a thread-local and to a global variable, and prints their addresses.
 * rewrite: runs generated code that adds at REGION, then other code from the same address that
 * adds one page up. The registers are the same for both. */
#include <string.h>
#include <time.h>

#include "region.h"

static __thread long own;
long global;

static void generated(int displacement)
{
	/* 1: lock incq displacement(%rdi); dec %rsi; jnz 1b; ret */
	unsigned char code[] = {0xf0, 0x48, 0xff, 0x87, 0, 0, 0, 0, 0x48, 0xff, 0xce, 0x75, 0xf3, 0xc3};
	char *place = REGION + HUGE;

	memcpy(code + 4, &displacement, 4);
	memcpy(place, code, sizeof(code));
	for (clock_t end = clock() + CLOCKS_PER_SEC / 2; clock() < end;)
		((void (*)(char *, long))place)(REGION, 100000);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[1], "rewrite")) {
		CHECK(!mprotect(map_at(REGION, 2 * HUGE, MADV_NOHUGEPAGE) + HUGE, SMALL, 7));
		generated(0);
		generated(SMALL);
		return 0;
	}
	printf("%p %p\n", &own, &global);
	for (clock_t end = clock() + CLOCKS_PER_SEC; clock() < end;)
		for (int i = 0; i < 100000; i++) {
			__asm__ volatile("lock incq %%fs:own@tpoff" : "+m"(own));
			__asm__ volatile("lock incq global(%%rip)" : "+m"(global));
		}
	return 0;
}
