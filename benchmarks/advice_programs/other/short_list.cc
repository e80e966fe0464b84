// Walks a list that fits the L1 cache, and divides at each node.
#include <list>

#include "../driver.h"

static std::list<uint64_t> divisors;

static void prepare()
{
	for (int i = 0; i < 300; i++)
		divisors.push_back(next_random() % 1000 + 2);
	divisors.sort();
}

static uint64_t pass()
{
	uint64_t state = 1;
	for (int round = 0; round < 10000; round++)
		for (uint64_t divisor : divisors)
			state = ~state / divisor;
	return state;
}
