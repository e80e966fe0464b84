// Its structs have padding and fill 20 MB, but the time goes to sin and exp.
#include <cmath>
#include <vector>

#include "../driver.h"

struct Body {
	bool is_fixed;
	double angle;
	bool is_visible;
	double energy;
	bool is_charged;
};

static std::vector<Body> bodies(500'000);

static void prepare()
{
	for (Body &body : bodies)
		body.angle = next_random() % 1000;
}

static uint64_t pass()
{
	for (Body &body : bodies)
		if (!body.is_fixed)
			body.energy = std::exp(std::sin(body.angle)) + body.is_visible + body.is_charged;
	return bodies[5].energy;
}
