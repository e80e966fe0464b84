// Totals the fines for overdue library loans. It needs two members of a record that is mostly text.
// expect remedy: Split
include!("../driver.rs");

#[allow(dead_code)]
struct Details {
    title: [u8; 96],
    borrower: [u8; 64],
    barcode: u64,
}

#[allow(dead_code)]
struct Loan {
    due_day: u32,
    daily_fine: u32,
    #[cfg(not(after))]
    details: Details,
}

#[derive(Default)]
struct Library {
    loans: Vec<Loan>,
    #[cfg(after)]
    details: Vec<Details>,
}

fn prepare() -> Library {
    let (mut library, mut random) = (Library::default(), Random::new());
    for barcode in 0..1_200_000 {
        let details = Details { title: [b't'; 96], borrower: [b'b'; 64], barcode };
        library.loans.push(Loan {
            due_day: (random.next() % 400) as u32,
            daily_fine: 10 + (barcode % 4) as u32,
            #[cfg(not(after))]
            details,
        });
        #[cfg(after)]
        library.details.push(details);
    }
    library
}

fn fines_on(day: u32, loans: &[Loan]) -> u64 {
    loans
        .iter()
        .map(|loan| u64::from(day.saturating_sub(loan.due_day) * loan.daily_fine)) // expect: sparse_lines
        .sum()
}

#[inline(never)]
fn pass(library: &mut Library) -> u64 {
    (200..207).map(|day| fines_on(day, &library.loans)).sum()
}
