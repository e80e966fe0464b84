/* compiler NAME STEP...: acts as a JIT compiler, under that name. x86-64 only.
 *
 *   anon, memfd, file PATH   make 256 bytes of code there; it runs at offset 0x40
 *   line FORMAT OFFSET       write a line of the perf map; FORMAT gets the address of that offset
 *   truncate, replace        start the map again, in the same file or in a new one
 *   load NAME, move          log the code in a jitdump file, or log that it came from elsewhere
 *   flush                    write out the jitdump file
 *   run COUNT                touch that many new pages of the region
 *   await_read               wait until another process has read the perf map
 *   fork                     go on in a child
 *   sleep MS, go             wait; for a line on stdin
 */
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/inotify.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>

#include "region.h"

#define ENTRY 0x40

static char *code, map_path[64];
static FILE *map, *dump;
static int map_reads = -1; /* an inotify descriptor, in a run that has an await_read step */

static void make_code(int fd)
{
	static const unsigned char store_and_return[] = {0xc6, 0x07, 0x01, 0xc3};
	int flags = fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;

	CHECK(fd < 0 || !ftruncate(fd, SMALL));
	code = mmap(0, SMALL, PROT_READ | PROT_WRITE | PROT_EXEC, flags, fd, 0);
	CHECK(code != MAP_FAILED);
	memcpy(code + ENTRY, store_and_return, sizeof(store_and_return));
}

static void start_map(void)
{
	sprintf(map_path, "/tmp/perf-%d.map", getpid());
	CHECK(map = fopen(map_path, "w"));
	setbuf(map, NULL);
	CHECK(map_reads < 0 || inotify_add_watch(map_reads, map_path, IN_ACCESS) >= 0);
	fprintf(stderr, "map %s\n", map_path);
}

static void log_record(uint32_t type, uint64_t *words, size_t size, const char *name)
{
	struct timespec now;
	size_t name_size = name ? strlen(name) + 1 : 0, code_size = name ? 256 : 0;

	if (!dump) {
		uint32_t header[10] = {0x4A695444, 1, 40, 62, 0, getpid()};
		char path[64];

		sprintf(path, "jit-%d.dump", getpid());
		CHECK(dump = fopen(path, "w+"));
		fwrite(header, sizeof(header), 1, dump);
		CHECK(mmap(0, SMALL, PROT_READ | PROT_EXEC, MAP_PRIVATE, fileno(dump), 0) != MAP_FAILED);
	}
	clock_gettime(CLOCK_MONOTONIC, &now);

	uint64_t whole = 16 + size + name_size + code_size;
	uint64_t prefix[] = {type | whole << 32, now.tv_sec * 1000000000 + now.tv_nsec};

	fwrite(prefix, sizeof(prefix), 1, dump);
	fwrite(words, size, 1, dump);
	fwrite(name ?: "", name_size, 1, dump);
	fwrite(code, code_size, 1, dump);
}

int main(int argc, char **argv)
{
	char *page = map_at(REGION, 1024 * SMALL, MADV_NOHUGEPAGE);
	uint64_t index = 0, ids = (uint64_t)gettid() << 32 | getpid();

	prctl(PR_SET_NAME, argv[1]);
	for (char **word = argv + 2; *word; word++)
		if (!strcmp(*word, "await_read"))
			CHECK((map_reads = inotify_init()) >= 0);
	for (char **word = argv + 2; *word; word++) {
		const char *step = *word;
		uint64_t here = (uint64_t)code, elsewhere = here + SMALL;

		if (!strcmp(step, "anon")) {
			make_code(-1);
		} else if (!strcmp(step, "memfd")) {
			make_code(memfd_create("doublemapper", 0));
		} else if (!strcmp(step, "file")) {
			make_code(open(*++word, O_RDWR | O_CREAT, 0644));
		} else if (!strcmp(step, "line")) {
			if (!map)
				start_map();
			fprintf(map, word[1], here + strtol(word[2], NULL, 16));
			word += 2;
		} else if (!strcmp(step, "truncate") || !strcmp(step, "replace")) {
			CHECK(*step == 't' || !unlink(map_path));
			start_map();
		} else if (!strcmp(step, "load")) {
			log_record(0, (uint64_t[]){ids, here, here, 256, ++index}, 40, *++word);
		} else if (!strcmp(step, "move")) {
			log_record(0, (uint64_t[]){ids, elsewhere, elsewhere, 256, ++index}, 40, "moved");
			log_record(1, (uint64_t[]){ids, here, elsewhere, here, 256, index}, 48, NULL);
		} else if (!strcmp(step, "flush")) {
			fflush(dump);
		} else if (!strcmp(step, "run")) {
			for (int count = atoi(*++word); count; count--, page += SMALL)
				((void (*)(char *))(code + ENTRY))(page);
		} else if (!strcmp(step, "await_read")) {
			CHECK(poll(&(struct pollfd){map_reads, POLLIN}, 1, 60000) == 1);
		} else if (!strcmp(step, "fork")) {
			if (fork())
				return wait(NULL) < 0;
			map = NULL;
		} else if (!strcmp(step, "sleep")) {
			usleep(1000 * atoi(*++word));
		} else {
			CHECK(!strcmp(step, "go"));
			await_go();
		}
	}
	return 0;
}
