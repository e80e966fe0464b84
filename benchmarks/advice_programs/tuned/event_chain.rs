// Replays events that are linked through boxes, in an order unlike that of their allocation.
// expect remedy: Vec
include!("../driver.rs");

struct Event {
    amount: u64,
    #[cfg(not(after))]
    next: Option<Box<Event>>,
}

fn shuffled<T>(make: impl Fn(u64) -> T) -> Vec<T> {
    let (mut events, mut random): (Vec<T>, _) = ((0..2_000_000).map(make).collect(), Random::new());
    for i in 1..events.len() {
        events.swap(i, random.next() as usize % (i + 1));
    }
    events
}

#[cfg(after)]
fn prepare() -> Vec<Event> {
    shuffled(|amount| Event { amount })
}

#[cfg(after)]
#[inline(never)]
fn pass(events: &mut Vec<Event>) -> u64 {
    events.iter().fold(0u64, |state, event| state.wrapping_mul(31) ^ event.amount)
}

#[cfg(not(after))]
fn prepare() -> Option<Box<Event>> {
    let events = shuffled(|amount| Box::new(Event { amount, next: None }));
    events.into_iter().rev().fold(None, |next, mut event| {
        event.next = next;
        Some(event)
    })
}

#[cfg(not(after))]
#[inline(never)]
fn pass(first: &mut Option<Box<Event>>) -> u64 {
    let (mut state, mut link) = (0u64, &*first);
    while let Some(event) = link { // expect: pointer_chasing
        state = state.wrapping_mul(31) ^ event.amount; // expect: pointer_chasing
        link = &event.next; // expect: pointer_chasing
    }
    state
}
