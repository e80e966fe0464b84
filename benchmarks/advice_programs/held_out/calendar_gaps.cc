// Finds the longest free time in the calendar of each room. A calendar is a std::set that is only read.
#include "../driver.h"

#include <algorithm>
#include <set>
#include <vector>

#if AFTER
using Calendar = std::vector<uint64_t>;
#else
using Calendar = std::set<uint64_t>;
#endif

static std::vector<Calendar> rooms(1000);

static void prepare()
{
	for (uint64_t time = 0; time < 750'000; time++) {
		Calendar &room = rooms[next_random() % rooms.size()];
		room.insert(room.end(), time);
	}
}

static uint64_t longest_gap(const Calendar &bookings)
{
	uint64_t previous = 0, longest = 0;
	for (uint64_t start : bookings) { // expect: pointer_chasing
		longest = std::max(longest, start - previous);
		previous = start;
	}
	return longest;
}

static uint64_t pass()
{
	uint64_t total = 0;
	for (const Calendar &room : rooms)
		total += longest_gap(room);
	return total;
}
