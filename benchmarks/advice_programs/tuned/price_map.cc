// Looks up prices in a std::map, although nothing needs their order.
// also present: missing_prefetch
#include <map>
#include <vector>

#include "../driver.h"

#if AFTER
class Prices {
	std::vector<std::pair<uint64_t, uint64_t>> slots{1 << 21};

public:
	uint64_t &operator[](uint64_t key)
	{
		size_t at = key * 0x9e3779b97f4a7c15 >> 43;
		while (slots[at].first && slots[at].first != key)
			at = (at + 1) % slots.size();
		slots[at].first = key;
		return slots[at].second;
	}
};
#else
using Prices = std::map<uint64_t, uint64_t>;
#endif

static Prices prices;
static std::vector<uint64_t> products(1'000'000);

static void prepare()
{
	for (uint64_t &product : products)
		prices[product = next_random()] = 5;
}

static uint64_t pass()
{
	uint64_t total = 0;
	for (int i = 0; i < 200'000; i++)
		total += prices[products[i * 5]]; // expect: pointer_chasing
	return total;
}
