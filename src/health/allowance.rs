//! Two allowances that a whole fleet shares, so that finding out about bad providers costs few calls
//! however many they are, and however little traffic there is.

/// The calls that a failed trial must be paid for with. It is under 1% at the most.
const FIRST_PRICE: i32 = 4;
const MAX_PRICE: i32 = 128;
const MAX_DEBT: i32 = 8 * MAX_PRICE;

/// Spaces out the trials and probes that time alone has made due.
#[derive(Debug, Default)]
pub(super) struct TrialAllowance {
    /// It grows with each failure in a row.
    price: i32,
    /// The calls that have ended, less the prices. Up to one price is saved.
    balance: i32,
}

impl TrialAllowance {
    pub(super) fn is_spent(&self) -> bool {
        self.balance < 0
    }

    pub(super) fn on_call(&mut self) {
        self.balance = (self.balance + 1).min(MAX_PRICE);
    }

    pub(super) fn on_failed_trial(&mut self) {
        self.price = (self.price * 4).clamp(FIRST_PRICE, MAX_PRICE);
        self.balance = (self.balance - self.price).max(-MAX_DEBT);
    }
}

/// A further attempt that is refused again costs this many calls, and this many of those spend it.
const PRICE_OF_REFUSAL: u32 = 32;
const REFUSALS_ALLOWED: u32 = 10;

/// Ends the free redirects of calls that were shed, when other providers refuse them too.
#[derive(Debug, Default)]
pub(super) struct RedirectAllowance {
    debt: u32,
}

impl RedirectAllowance {
    pub(super) fn is_spent(&self) -> bool {
        self.debt >= REFUSALS_ALLOWED * PRICE_OF_REFUSAL
    }

    pub(super) fn on_call(&mut self, is_repeat: bool, is_refused: bool) {
        self.debt = match (is_repeat, is_refused) {
            (true, true) => {
                (self.debt + PRICE_OF_REFUSAL).min(2 * REFUSALS_ALLOWED * PRICE_OF_REFUSAL)
            }
            (true, false) => self.debt.saturating_sub(PRICE_OF_REFUSAL),
            (false, _) => self.debt.saturating_sub(1),
        };
    }
}
