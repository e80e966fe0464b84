/* Keeps pages at their physical addresses, for a test that reads pagemap some time after the
 * samples. It does so only in a workload that is built with -DPINNED. */
#pragma once

#include <fcntl.h>
#include <sys/uio.h>

#include "region.h"

#define PIPE_SIZE (1 << 20) /* the most that needs no CAP_SYS_RESOURCE */

/* Compaction migrates even pages that mlock() holds, but not those that a pipe refers to. */
static inline void pin(char *start, long size)
{
#ifdef PINNED
	for (long done = 0, taken; done < size; done += taken) {
		struct iovec rest = {start + done, size - done};
		int ends[2];

		CHECK(!pipe(ends) && fcntl(ends[1], F_SETPIPE_SZ, PIPE_SIZE) > 0);
		CHECK((taken = vmsplice(ends[1], &rest, 1, 0)) > 0);
		close(ends[1]);
	}
#endif
}
