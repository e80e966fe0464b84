/* Page faults under known call stacks. Each argument names a scene, which takes PAGES faults in
 * the region. With -DLIBRARY it is the library that the scene `library` opens.
 */
#include <alloca.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "region.h"

#define PAGES 23
#ifndef LARGE
#define LARGE 20000
#endif
/* Neither inlined nor cloned, and with work after each call, so that every frame is on the stack. */
#define FRAME __attribute__((noinline, used))
#define STAY() asm volatile("" ::: "memory")

typedef void (*action)(void);

#ifdef LIBRARY

FRAME void in_library(action next)
{
	next();
	STAY();
}

#else

static char *fresh(void)
{
	return map_at(REGION, PAGES * SMALL, MADV_NOHUGEPAGE);
}

FRAME void touch(void)
{
	volatile char *pages = fresh();

	for (int i = 0; i < PAGES; i++)
		pages[i * SMALL] = 1;
}

FRAME void large_frame(void)
{
	volatile char untouched[LARGE];

	untouched[0] = 0;
	touch();
	untouched[1] = untouched[0];
}

FRAME void variable_frame(int size)
{
	volatile char *room = alloca(size);

	room[0] = 0;
	large_frame();
	STAY();
}

/* gcc finds this frame's CFA by reading it from the stack. */
FRAME void realigned_frame(int size)
{
	volatile char aligned[64] __attribute__((aligned(64))), *room = alloca(size);

	aligned[0] = room[0] = 0;
	variable_frame(size + aligned[0]);
	STAY();
}

FRAME int compare(const void *a, const void *b)
{
	touch();
	STAY();
	return 0;
}

FRAME void handler(int number)
{
	touch();
	STAY();
}

FRAME void *thread(void *unused)
{
	touch();
	STAY();
	return NULL;
}

FRAME void recurse(int depth)
{
	if (depth)
		recurse(depth - 1);
	else
		touch();
	STAY();
}

/* Functions without CFI. The last two leave their caller's frame pointer where it is. The last also
 * moves the stack pointer by a register, so the size of its frame cannot be read from its code. */
void with_pointer(action), without_pointer(action), unknown_frame(action);
asm(".text\n.globl with_pointer, without_pointer, unknown_frame\n"
    ".type with_pointer, @function\nwith_pointer:\n"
    "push %rbp; mov %rsp, %rbp; call *%rdi; pop %rbp; ret\n"
    ".size with_pointer, . - with_pointer\n"
    ".type without_pointer, @function\nwithout_pointer:\n"
    "push %rax; call *%rdi; pop %rax; ret\n"
    ".size without_pointer, . - without_pointer\n"
    ".type unknown_frame, @function\nunknown_frame:\n"
    "push %r12; mov %rsp, %r12; and $48, %r12; sub %r12, %rsp; call *%rdi\n"
    "add %r12, %rsp; pop %r12; ret\n"
    ".size unknown_frame, . - unknown_frame\n");

FRAME void keeps_pointer(void (*through)(action), int size)
{
	volatile char *room = alloca(size);

	room[0] = 0;
	through(touch);
	STAY();
}

static void *generated(const char *code, int size)
{
	int all = PROT_READ | PROT_WRITE | PROT_EXEC;

	return memcpy(mmap(NULL, SMALL, all, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), code, size);
}

FRAME void scene(const char *name, int size)
{
	static char other_stack[1 << 16];
	pthread_t id;
	int pair[2] = {};

	if (!strcmp(name, "frames")) {
		realigned_frame(size);
	} else if (!strcmp(name, "callback")) {
		qsort(pair, 2, sizeof(*pair), compare);
	} else if (!strcmp(name, "signal")) {
		struct sigaction how = {.sa_handler = handler, .sa_flags = SA_ONSTACK};

		sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof(other_stack)}, NULL);
		sigaction(SIGUSR1, &how, NULL);
		raise(SIGUSR1);
	} else if (!strcmp(name, "thread")) {
		pthread_create(&id, NULL, thread, NULL);
		pthread_join(id, NULL);
	} else if (!strcmp(name, "fork")) {
		if (!fork()) {
			large_frame();
			_exit(0);
		}
		wait(NULL);
	} else if (!strcmp(name, "kernel")) {
		char *pages = fresh();
		int fd = open("/dev/zero", O_RDONLY);

		for (int i = 0; i < PAGES; i++)
			CHECK(read(fd, pages + i * SMALL, 1) == 1);
	} else if (!strcmp(name, "vdso")) {
		char *pages = fresh();

		for (int i = 0; i < PAGES; i++)
			clock_gettime(CLOCK_MONOTONIC_COARSE, (struct timespec *)(pages + i * SMALL));
	} else if (!strcmp(name, "deep")) {
		recurse(100);
	} else if (!strcmp(name, "too_deep")) {
		recurse(200);
	} else if (!strcmp(name, "with_pointer")) {
		keeps_pointer(with_pointer, size);
	} else if (!strcmp(name, "without_pointer")) {
		keeps_pointer(without_pointer, size);
	} else if (!strcmp(name, "unknown_frame")) {
		keeps_pointer(unknown_frame, size);
	} else if (!strcmp(name, "jit")) {
		/* push rbp; mov rbp, rsp; call rdi; pop rbp; ret */
		keeps_pointer(generated("\x55\x48\x89\xe5\xff\xd7\x5d\xc3", 8), size);
	} else if (!strcmp(name, "wild_jit")) {
		/* push rbp; mov rbp, rdi; call rdi; pop rbp; ret */
		keeps_pointer(generated("\x55\x48\x89\xfd\xff\xd7\x5d\xc3", 8), size);
	} else {
		void *library = dlopen(name, RTLD_NOW);

		((void (*)(action))dlsym(library, "in_library"))(touch);
		dlclose(library);
	}
	STAY();
}

int main(int count, char **words)
{
	for (int i = 1; i < count; i++) {
		if (!strcmp(words[i], "wait"))
			await_go();
		else
			scene(words[i], 100 + count);
	}
	STAY();
	return 0;
}

#endif
