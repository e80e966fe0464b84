// refault FAULTS [THREADS]: each thread takes exactly FAULTS page faults in `touch`, on 4K pages
// of its own 16 MiB from 0x200000000000, which it discards whenever it has touched them all.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum { PAGE = 4096, PAGES = 4096, MAX_THREADS = 16 };
static char *const BASE = (char *)0x200000000000;
static long faults;

__attribute__((noipa)) void touch(volatile char *page) { *page = 1; }

static void *work(void *region)
{
    for (long done = 0; done < faults; done++) {
        if (done % PAGES == 0)
            madvise(region, (size_t)PAGES * PAGE, MADV_DONTNEED);
        touch((char *)region + done % PAGES * PAGE);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    int threads = argc > 2 ? atoi(argv[2]) : 1;
    size_t size = (size_t)threads * PAGES * PAGE;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;
    if (argc < 2 || threads < 1 || threads > MAX_THREADS ||
        mmap(BASE, size, PROT_READ | PROT_WRITE, flags, -1, 0) != BASE) {
        fputs("usage: refault FAULTS [THREADS]\n", stderr);
        return 2;
    }
    madvise(BASE, size, MADV_NOHUGEPAGE);
    faults = atol(argv[1]);
    pthread_t others[MAX_THREADS];
    for (int i = 1; i < threads; i++)
        pthread_create(&others[i], NULL, work, BASE + (size_t)i * PAGES * PAGE);
    work(BASE);
    for (int i = 1; i < threads; i++)
        pthread_join(others[i], NULL);
    return 0;
}
