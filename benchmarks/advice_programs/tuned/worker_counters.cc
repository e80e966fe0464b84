// Two workers count their requests in neighbouring atomic counters.
#include <atomic>
#include <thread>

#include "../driver.h"

struct alignas(AFTER ? 128 : 8) Counter {
	std::atomic<uint64_t> requests;
};

alignas(128) static Counter counters[2];

static void serve(Counter &counter)
{
	for (int i = 0; i < 5'000'000; i++)
		counter.requests.fetch_add(1, std::memory_order_relaxed); // expect: contended_line
}

static void prepare() {}

static uint64_t pass()
{
	std::thread other(serve, std::ref(counters[1]));
	serve(counters[0]);
	other.join();
	return counters[0].requests + counters[1].requests;
}
