/* Overwrites the start of munmap in its own copy of the C library, as MPI libraries do.
 *
 * usage: patched absolute|trampoline|inline|writable early|late
 *
 * The patch jumps to a hook, directly or through anonymous memory, or makes the system call itself.
 * With `writable`, it jumps directly, and the code of mmap is left writable.
 * It is written before "ready" is printed, or after the first line of input. Each line makes the
 * program map and unmap ROUNDS times, and print the hook's calls and whether the patch is intact.
 */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define APART __attribute__((noipa))
#define ROUNDS 10
#define PAGE 4096
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)

static unsigned char *code, patch[16];
static size_t patch_size;
static char *volatile block;
static volatile int hook_calls;

APART int hook(void *start, size_t length)
{
	hook_calls++;
	return syscall(SYS_munmap, start, length);
}

APART void make_mapping(void) { block = mmap(0, PAGE, PROT_WRITE, PRIVATE, -1, 0); }
APART void make_heap(void) { block = malloc(1 << 20); }
APART void touch_mapping(void) { block[0] = 1; }
APART void touch_unmapped(void) { block[1] = 1; }
APART void touch_heap(void) { block[PAGE] = 1; }

static void protect(void *function, int extra)
{
	mprotect((void *)((uintptr_t)function & -PAGE), 2 * PAGE, PROT_READ | PROT_EXEC | extra);
}

static void apply(const char *style)
{
	void *target = hook;

	code = dlsym(RTLD_DEFAULT, "munmap");
	memcpy(patch, "\x49\xbb--------\x41\xff\xe3", patch_size = 13); /* mov r11, hook; jmp r11 */
	memcpy(patch + 2, &target, 8);
	if (!strcmp(style, "trampoline")) {
		unsigned char *near = mmap(0, PAGE, PROT_WRITE | PROT_EXEC, PRIVATE, -1, 0);
		int32_t distance = near - (code + 5);

		memcpy(near, patch, patch_size);
		memcpy(patch, "\xe9", 1), memcpy(patch + 1, &distance, 4), patch_size = 5;
	} else if (!strcmp(style, "inline")) {
		memcpy(patch, "\x6a\x0b\x58\x0f\x05\xc3", patch_size = 6); /* rax = 11; syscall; ret */
	}
	protect(code, PROT_WRITE);
	memcpy(code, patch, patch_size);
	protect(code, 0);
	if (!strcmp(style, "writable"))
		protect(dlsym(RTLD_DEFAULT, "mmap"), PROT_WRITE);
}

int main(int argc, char **argv)
{
	if (!strcmp(argv[2], "early"))
		apply(argv[1]);
	setlinebuf(stdout);
	puts("ready");
	while (getchar() != EOF) {
		if (!code)
			apply(argv[1]);
		for (int i = 0; i < ROUNDS; i++) {
			make_mapping();
			touch_mapping();
			munmap(block, PAGE);
			/* No probe sees this, so it keeps the old site if munmap went unseen too. */
			syscall(SYS_mmap, block, PAGE, PROT_WRITE, PRIVATE | MAP_FIXED, -1, 0);
			touch_unmapped();
			make_heap();
			touch_heap();
		}
		printf("%d %s\n", hook_calls, memcmp(code, patch, patch_size) ? "damaged" : "intact");
	}
}
