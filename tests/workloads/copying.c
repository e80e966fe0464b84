/* copying SECONDS PERCENT: spends that share of its CPU time in the kernel, copying a cached file,
 * and the rest on arithmetic. It prints the share that its own CPU clock measured. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define SIZE (4 << 20)

int main(int argc, char **argv)
{
	static char buffer[SIZE];
	int file = memfd_create("data", 0);
	volatile unsigned long x = 1;
	double in_kernel, total;

	if (write(file, buffer, SIZE) != SIZE)
		return 1;
	in_kernel = clock(); /* Starting is nearly all page faults. */
	while ((total = clock()) < atof(argv[1]) * CLOCKS_PER_SEC) {
		if (100 * in_kernel < atof(argv[2]) * total) {
			if (pread(file, buffer, SIZE, 0) != SIZE)
				return 1;
			in_kernel += clock() - total;
		} else {
			for (int i = 0; i < 500000; i++)
				x = x * 3 + 1;
		}
	}
	fprintf(stderr, "share %f\n", in_kernel / total);
}
