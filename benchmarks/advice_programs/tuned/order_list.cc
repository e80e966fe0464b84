// Totals the orders in a std::list that sorting has scattered over the heap.
// expect remedy: std::vector
#include <algorithm>
#include <list>
#include <vector>

#include "../driver.h"

struct Order {
	uint32_t id;
	uint32_t cents;
};

#if AFTER
static std::vector<Order> orders;
#else
static std::list<Order> orders;
#endif

static void prepare()
{
	auto by_id = [](const Order &a, const Order &b) { return a.id < b.id; };
	for (uint32_t i = 0; i < 2'000'000; i++)
		orders.push_back({uint32_t(next_random()), i % 1000});
#if AFTER
	std::sort(orders.begin(), orders.end(), by_id);
#else
	orders.sort(by_id);
#endif
}

static uint64_t pass()
{
	uint64_t total = 0;
	for (const Order &order : orders) // expect: pointer_chasing
		total += order.cents; // expect: pointer_chasing
	return total;
}
