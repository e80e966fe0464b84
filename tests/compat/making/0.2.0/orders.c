/* The program that the recordings of release 0.2.0 were made of. It allocates a shuffled list of
 * orders and walks it. It is for x86-64, and has no C library, so that a recording names no other
 * file. */
#include <asm/unistd.h>
#include <linux/mman.h>

#define NOT_INLINED __attribute__((noipa))
#define HEAP_BYTES (80L << 20)
#define ORDERS (1L << 18)

struct order {
	struct order *next;
	char customer[120];
	long total;
	char address[120];
};

static char *heap;
volatile long result;

static inline long system_call(long number, long a, long b, long c, long d)
{
	register long r10 asm("r10") = d, r8 asm("r8") = -1, r9 asm("r9") = 0;

	asm volatile("syscall"
		     : "+a"(number)
		     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
		     : "rcx", "r11", "memory");
	return number;
}

NOT_INLINED void *malloc(unsigned long size)
{
	heap += size;
	return heap - size;
}

NOT_INLINED void free(void *block)
{
	result = (long)block;
}

NOT_INLINED struct order *load_orders(void)
{
	struct order *orders = malloc(ORDERS * sizeof(*orders));

	/* A linear congruential sequence with a full period visits every order. */
	for (long at = 0; at < ORDERS; at++)
		orders[at].next = &orders[(at * 1664525 + 1013904223) % ORDERS];
	return orders;
}

NOT_INLINED long revenue(struct order *order, long steps)
{
	long sum = 0;

	for (; steps--; order = order->next)
		sum += order->total;
	return sum;
}

NOT_INLINED void run(void)
{
	heap = (char *)system_call(__NR_mmap, 0x20000000, HEAP_BYTES, PROT_READ | PROT_WRITE,
				   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
	system_call(__NR_madvise, (long)heap, HEAP_BYTES, MADV_NOHUGEPAGE, 0);

	struct order *orders = load_orders();

	result = revenue(orders, 5000000);
	free(orders);
	system_call(__NR_exit_group, 0, 0, 0, 0);
}

asm(".globl _start; .type _start, @function\n"
    "_start: .cfi_startproc; .cfi_undefined rip; call run; hlt; .cfi_endproc\n"
    ".size _start, . - _start");
