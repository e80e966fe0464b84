/* storm COUNT [PROGRAM]: COUNT children, two at a time, each of which touches 7 pages of the
 * fixed region and then exits or runs PROGRAM. */
#include <sys/wait.h>

#include "region.h"

int main(int argc, char **argv)
{
	char *memory = map_at(REGION, 7 * SMALL, MADV_NOHUGEPAGE);

	await_go();
	for (long born = 0; born < atol(argv[1]); born++) {
		pid_t child = fork();

		CHECK(child >= 0);
		if (!child) {
			for (int page = 0; page < 7; page++)
				((volatile char *)memory)[page * SMALL] = 1;
			if (argc > 2)
				execv(argv[2], argv + 2);
			_exit(0);
		}
		if (born)
			wait(NULL);
	}
	wait(NULL);
	return 0;
}
