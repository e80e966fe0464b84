// Totals the chargeable weight of parcels, whose flags are each declared beside what they describe.
#include "../driver.h"

#include <numeric>
#include <vector>

struct Parcel {
#if AFTER
	int64_t grams, volume, surcharge;
	bool weighed, measured, fragile;
	uint8_t zone;
#else
	bool weighed;
	int64_t grams;
	bool measured;
	int64_t volume;
	bool fragile;
	int64_t surcharge;
	uint8_t zone;
#endif

	int64_t chargeable() const
	{
		return weighed * grams + measured * volume + fragile * surcharge + zone; // expect: struct_padding
	}
};

static std::vector<Parcel> parcels;

static void prepare()
{
	parcels.reserve(5'000'000);
	for (int i = 0; i < 5'000'000; i++) {
		Parcel parcel{};
		parcel.weighed = parcel.measured = true;
		parcel.fragile = i % 9 == 0;
		parcel.grams = i % 5000;
		parcel.volume = i % 700;
		parcel.surcharge = 250;
		parcel.zone = i % 5;
		parcels.push_back(parcel);
	}
}

static uint64_t pass()
{
	auto add = [](uint64_t total, const Parcel &parcel) { return total + parcel.chargeable(); };
	return std::accumulate(parcels.begin(), parcels.end(), uint64_t{}, add);
}
