/* heap KIND: follows a chain through 128M that it got in one of several ways, until it is killed.
 * KIND is block (one malloc), nodes (a malloc each), thread (nodes, from another thread), mapped
 * (its own mmap), shared (a shared mmap), forks (a block in each of four children), or prctl
 * (a block, under PR_SET_THP_DISABLE). */
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>

#include "on_demand.h"

#define SIZE (128L << 20)
#define NODE 56
#define COUNT (SIZE / LINE)

static void *start;

static void *link_nodes(void *unused)
{
	void **nodes = malloc(COUNT * sizeof(*nodes));
	u32 *order = shuffled(COUNT);

	for (long i = 0; i < COUNT; i++)
		nodes[i] = malloc(NODE);
	for (long i = 0; i < COUNT; i++)
		*(void **)nodes[order[i]] = nodes[order[(i + 1) % COUNT]];
	start = nodes[0];
	return unused;
}

static void link_block(void *block)
{
	CHECK(block && block != MAP_FAILED);
	link_blocks(start = block, SIZE, LINE);
}

__attribute__((noipa)) static void follow(void *volatile *node)
{
	for (;;)
		node = *node;
}

int main(int argc, char **argv)
{
	const char *kind = argv[argc - 1];
	pthread_t thread;

	(void)serve;
	if (!strcmp(kind, "forks")) {
		for (int child = 0; fork(); child++)
			if (child == 3)
				pause();
		prctl(PR_SET_PDEATHSIG, SIGKILL);
	}
	if (!strcmp(kind, "prctl"))
		CHECK(!prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0));
	if (!strcmp(kind, "nodes")) {
		link_nodes(NULL);
	} else if (!strcmp(kind, "thread")) {
		CHECK(!pthread_create(&thread, NULL, link_nodes, NULL) && !pthread_join(thread, NULL));
	} else if (!strcmp(kind, "mapped") || !strcmp(kind, "shared")) {
		int flags = MAP_ANONYMOUS | (*kind == 's' ? MAP_SHARED : MAP_PRIVATE);

		link_block(mmap(NULL, SIZE, PROT_READ | PROT_WRITE, flags, -1, 0));
	} else {
		link_block(malloc(SIZE));
	}
	puts("ready");
	fflush(stdout);
	follow(start);
}
