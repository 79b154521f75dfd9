//! Numbers that are checked as they are read, so that an error has its line.

use serde::Deserialize;

/// A whole number in a range.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u64")]
pub struct Within<const LOW: u64, const HIGH: u64>(pub u64);

impl<const LOW: u64, const HIGH: u64> TryFrom<u64> for Within<LOW, HIGH> {
    type Error = String;

    fn try_from(number: u64) -> Result<Self, String> {
        let message = || format!("expected a number from {LOW} to {HIGH}, not {number}");
        (LOW..=HIGH)
            .contains(&number)
            .then_some(Self(number))
            .ok_or_else(message)
    }
}

impl<const LOW: u64, const HIGH: u64> Default for Within<LOW, HIGH> {
    fn default() -> Self {
        Self(LOW)
    }
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(try_from = "f64")]
pub struct Share(pub f64);

impl TryFrom<f64> for Share {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        (0.0..=1.0)
            .contains(&share)
            .then_some(Self(share))
            .ok_or_else(|| format!("expected a share from 0 to 1, not {share}"))
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
pub struct Factor(pub f64);

impl TryFrom<f64> for Factor {
    type Error = String;

    fn try_from(factor: f64) -> Result<Self, String> {
        let message = || format!("expected a factor from 0.001 to 1000, not {factor}");
        (1e-3..=1e3)
            .contains(&factor)
            .then_some(Self(factor))
            .ok_or_else(message)
    }
}
