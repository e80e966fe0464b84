/* Two fibers on one thread, with an allocator that switches between them inside malloc.
 *
 * Only touch_X writes to the blocks of make_X. It prints how many blocks each fiber got. It first
 * installs a seccomp filter that forbids the system call of a return probe's trampoline.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <ucontext.h>

#define APART __attribute__((noipa))
#define PAGE 4096
#define SYS_URETPROBE 335

static ucontext_t fibers[2], outside;
static int current, is_switching, made[2];
static char heap[1 << 24] __attribute__((aligned(PAGE))), stacks[2][16 << 10], *next = heap;
static char *volatile blocks[2];

APART void *malloc(size_t size)
{
	if (is_switching) {
		current ^= 1;
		swapcontext(&fibers[!current], &fibers[current]);
	}
	size = size + PAGE - 1 & -PAGE;
	return (next += size) - size;
}

void free(void *block) {}
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) { return memmove(malloc(size), old ?: heap, size); }

APART void make_a(void) { blocks[0] = malloc(2 * PAGE); }
APART void make_b(void) { blocks[1] = malloc(PAGE); }
APART void touch_a(void) { *blocks[0] = 1; }
APART void touch_b(void) { *blocks[1] = 1; }

static void fiber_a(void)
{
	for (; made[0] < 50; made[0]++)
		make_a(), touch_a();
}

static void fiber_b(void)
{
	for (;; made[1]++)
		make_b(), touch_b();
}

static void confine(void)
{
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_URETPROBE, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){4, rules});
}

int main(void)
{
	confine();
	for (int i = 0; i < 2; i++) {
		getcontext(&fibers[i]);
		fibers[i].uc_stack = (stack_t){.ss_sp = stacks[i], .ss_size = sizeof(stacks[i])};
		fibers[i].uc_link = &outside;
		makecontext(&fibers[i], i ? fiber_b : fiber_a, 0);
	}
	is_switching = 1;
	swapcontext(&outside, &fibers[0]);
	is_switching = 0;
	fprintf(stderr, "made %d and %d\n", made[0], made[1]);
}
