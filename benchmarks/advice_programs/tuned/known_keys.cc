// Looks up a batch of account numbers, and computes a check digit for each one that exists.
#include <vector>

#include "../driver.h"

class AccountSet {
	std::vector<uint32_t> slots = std::vector<uint32_t>(40'000'003);

public:
	void insert(uint32_t number) { slots[number % slots.size()] = number; }
	void prefetch(uint32_t number) const { __builtin_prefetch(&slots[number % slots.size()]); }
	bool is_taken(uint32_t number) const
	{
		return slots[number % slots.size()] != 0; // expect: missing_prefetch
	}
};

static AccountSet accounts;
static std::vector<uint32_t> requests(1 << 20);

static unsigned check_digit(uint32_t number)
{
	unsigned sum = 0;
	for (; number; number /= 10)
		sum += number % 10;
	return sum % 10;
}

static void prepare()
{
	for (int i = 0; i < 24'000'000; i++)
		accounts.insert(next_random());
	for (uint32_t &number : requests)
		number = next_random();
}

static uint64_t pass()
{
	uint64_t total = 0;
	for (size_t i = 0; i < requests.size(); i++) {
#if AFTER
		if (i + 16 < requests.size())
			accounts.prefetch(requests[i + 16]);
#endif
		if (accounts.is_taken(requests[i])) // expect: missing_prefetch
			total += check_digit(requests[i]);
	}
	return total;
}
