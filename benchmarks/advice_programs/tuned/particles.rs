// Sums the masses of particles, each of which has much else in it.
// expect remedy: Split
include!("../driver.rs");

#[allow(dead_code)]
#[derive(Clone, Default)]
struct Particle {
    position: [f64; 3],
    velocity: [f64; 3],
    #[cfg(not(after))]
    mass: u64,
    history: [f64; 9],
}

#[allow(dead_code)]
struct World {
    particles: Vec<Particle>,
    masses: Vec<u64>,
}

fn prepare() -> World {
    let mut particles = vec![Particle::default(); 2_000_000];
    particles.iter_mut().for_each(|particle| particle.position[0] = 1.0);
    #[cfg(not(after))]
    particles.iter_mut().for_each(|particle| particle.mass = 3);
    World { masses: vec![3; particles.len()], particles }
}

#[inline(never)]
fn pass(world: &mut World) -> u64 {
    #[cfg(after)]
    return world.masses.iter().sum();
    #[cfg(not(after))]
    return world.particles.iter().map(|particle| particle.mass).sum(); // expect: sparse_lines
}
