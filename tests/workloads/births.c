/* births COUNT [MICROSECONDS]: has COUNT threads, which on "go" each touch 7 pages of their own.
 * With MICROSECONDS, the oldest keeps dying and the newest makes another that often until then.
 * Prints how many threads touched. */
#include <pthread.h>
#include <semaphore.h>

#include "region.h"

static long count, touched, born;
static int turnover;
static volatile int going;
static sem_t wake, done, full;

static void *live(void *unused);

static void give_birth(void)
{
	pthread_attr_t attr;
	pthread_t thread;

	pthread_attr_init(&attr);
	pthread_attr_setstacksize(&attr, 65536);
	pthread_attr_setdetachstate(&attr, PTHREAD_CREATE_DETACHED);
	CHECK(!pthread_create(&thread, &attr, live, NULL));
}

static void *live(void *unused)
{
	if (++born == count)
		sem_post(&full);
	else if (born > count)
		sem_post(&wake);
	if (born < count || (turnover && !going && !usleep(turnover)))
		give_birth();
	else
		sem_post(&done);
	sem_wait(&wake);
	if (going == 2) {
		char *own = REGION + __sync_fetch_and_add(&touched, 1) * 7 * SMALL;

		for (int page = 0; page < 7; page++)
			((volatile char *)own)[page * SMALL] = 1;
		sem_post(&done);
	}
	return NULL;
}

int main(int argc, char **argv)
{
	int pending;

	count = atol(argv[1]);
	turnover = argc > 2 ? atoi(argv[2]) : 0;
	map_at(REGION, 2 * count * 7 * SMALL, MADV_NOHUGEPAGE);
	give_birth();
	sem_wait(&full);
	await_go();
	going = 1;
	sem_wait(&done);
	do { /* let those that were told to die do so */
		usleep(100000);
		sem_getvalue(&wake, &pending);
	} while (pending);
	going = 2;
	for (int i = 0; i < count; i++)
		sem_post(&wake);
	for (int i = 0; i < count; i++)
		sem_wait(&done);
	usleep(100000);
	printf("%ld\n", touched);
	return 0;
}
