/* The workload of the guests. It prints the address of its region, then does each job that it
 * reads, and answers with the number of major faults that the job took. */
#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define SMALL 4096L
#define HUGE (2L << 20)
#define HALF (16 * HUGE) /* the region's first half has small pages, and its second huge ones */
#define MPOL_BIND 2

static char *region;
static long first, count;

static void check(int failed, const char *what)
{
	if (failed) {
		perror(what);
		exit(1);
	}
}

static void *touch(void *unused)
{
	long step = first < HALF ? SMALL : HUGE;

	for (long i = 0; i < count; i++)
		((volatile char *)region)[first + i * step + 8] = 1;
	return NULL;
}

/* Loads byte 40 of every cache line. QEMU takes interrupts only at jumps, so the load is one
 * jump's target and comes just before the next. */
static void scan(long milliseconds)
{
	clock_t end = clock() + milliseconds * (CLOCKS_PER_SEC / 1000);

	while (clock() < end)
		for (char *line = region; line < region + 2 * HALF; line += 64)
			__asm__ volatile("movq 40(%0), %%rax" : : "r"(line) : "rax");
}

static void work(const char *job)
{
	unsigned long nodes = 1UL << first % 64;
	pthread_t thread;
	cpu_set_t cpus;

	if (!strcmp(job, "touch")) {
		touch(NULL);
	} else if (!strcmp(job, "thread")) {
		pthread_create(&thread, NULL, touch, NULL);
		pthread_join(thread, NULL);
	} else if (!strcmp(job, "child")) {
		if (!fork())
			_exit(!!touch(NULL));
		wait(NULL);
	} else if (!strcmp(job, "scan")) {
		scan(first);
	} else if (!strcmp(job, "swap")) {
		check(madvise(region, HALF, MADV_PAGEOUT), job);
	} else if (!strcmp(job, "cpu")) {
		CPU_ZERO(&cpus);
		CPU_SET(first, &cpus);
		check(sched_setaffinity(0, sizeof(cpus), &cpus), job);
	} else {
		check(syscall(SYS_mbind, region, 2 * HALF, MPOL_BIND, &nodes, 64, 0), job);
	}
}

static long major_faults(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_majflt;
}

int main(void)
{
	char job[16];

	/* With five levels of paging the hint is taken, and the top level's index is not 0. */
	region = mmap((void *)(1L << 52), 2 * HALF + HUGE, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	check(region == MAP_FAILED, "mmap");
	region += -(uintptr_t)region % HUGE;
	check(madvise(region, HALF, MADV_NOHUGEPAGE), "madvise");
	check(madvise(region + HALF, HALF, MADV_HUGEPAGE), "madvise");
	setlinebuf(stdout);
	printf("%lu\n", (uintptr_t)region);
	while (scanf("%15s %ld %ld", job, &first, &count) == 3) {
		long before = major_faults();

		work(job);
		printf("%ld\n", major_faults() - before);
	}
	return 0;
}
