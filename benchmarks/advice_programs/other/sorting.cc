// Sorts random numbers, which is limited by mispredicted branches.
#include <algorithm>
#include <vector>

#include "../driver.h"

static std::vector<uint32_t> numbers(2'000'000);

static void prepare() {}

static uint64_t pass()
{
	std::generate(numbers.begin(), numbers.end(), next_random);
	std::sort(numbers.begin(), numbers.end());
	return numbers[1000];
}
