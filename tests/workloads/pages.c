/* Touches 1009 small pages and 13 huge ones, from an old thread, a new one, the main one and a
 * forked child. Prints "pid tid address size physical-address" for each, as pagemap has it. */
#include <fcntl.h>
#include <pthread.h>
#include <sys/wait.h>

#include "region.h"

static pthread_barrier_t go;

__attribute__((noinline)) void touch(char *start, long size, int count)
{
	int pagemap = open("/proc/self/pagemap", O_RDONLY);

	map_at(start, size * count, size == HUGE ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	for (char *page = start; page < start + size * count; page += size) {
		uint64_t entry = 0;

		*(volatile char *)(page + 8) = 1;
		if (pread(pagemap, &entry, 8, (uintptr_t)page / SMALL * 8) != 8)
			entry = 0;
		dprintf(1, "%d %d %p %ld %#lx\n", getpid(), gettid(), page, size,
			(entry & ((1UL << 55) - 1)) * SMALL);
	}
}

static void *share(void *which)
{
	static const int small[] = {251, 257, 263, 238}, huge[] = {3, 5, 2, 3};
	long n = (long)which;

	if (n == 0)
		pthread_barrier_wait(&go);
	touch(REGION + (2 * n << 30), SMALL, small[n]);
	touch(REGION + ((2 * n + 1) << 30), HUGE, huge[n]);
	return NULL;
}

int main(void)
{
	pthread_t old, new;
	int status;

	pthread_barrier_init(&go, NULL, 2);
	CHECK(!pthread_create(&old, NULL, share, (void *)0));
	await_go();
	if (!fork()) {
		share((void *)3);
		_exit(0);
	}
	CHECK(wait(&status) > 0 && !status);
	pthread_barrier_wait(&go);
	CHECK(!pthread_create(&new, NULL, share, (void *)1));
	share((void *)2);
	pthread_join(old, NULL);
	pthread_join(new, NULL);
	return 0;
}
