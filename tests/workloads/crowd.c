/* crowd THREADS: that many threads wait for "go", and then each touches 3 pages of its own. */
#include <pthread.h>

#include "region.h"

static pthread_barrier_t go;

static void *touch(void *pages)
{
	pthread_barrier_wait(&go);
	for (int page = 0; page < 3; page++)
		((volatile char *)pages)[page * SMALL] = 1;
	return NULL;
}

int main(int argc, char **argv)
{
	long count = atol(argv[1]);
	char *memory = map_at(REGION, 3 * count * SMALL, MADV_NOHUGEPAGE);
	pthread_t *threads = calloc(count, sizeof(*threads));
	pthread_attr_t small;

	pthread_attr_init(&small);
	pthread_attr_setstacksize(&small, 1 << 16);
	pthread_barrier_init(&go, NULL, count + 1);
	for (long n = 0; n < count; n++)
		CHECK(!pthread_create(&threads[n], &small, touch, memory + 3 * n * SMALL));
	await_go();
	pthread_barrier_wait(&go);
	while (count--)
		pthread_join(threads[count], NULL);
	return 0;
}
