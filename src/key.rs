//! The bytes by which a request is hashed or limited.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::net::IpAddr;

use crate::tagged::Tagged;

/// What a request is hashed or limited by: some bytes, or nothing.
///
/// Make one with `.into()` from text, bytes, an integer, an IP address, or an `Option` of these.
/// The bytes are the same on every platform: text is UTF-8, an integer of any width is its 64 bits
/// in little-endian order, and an address is its octets.
///
/// Write a key's closure where it is passed, or make it a `fn`. Rust cannot infer that a closure
/// bound by `let` returns a borrow of its argument.
///
/// ```
/// use tower_cluster::Key;
///
/// assert_eq!(Key::from("alice").bytes(), Some(&b"alice"[..]));
/// assert_eq!(Key::from(7_u32), Key::from(7_u64));
/// assert_eq!(Key::from(None::<&str>).bytes(), None);
/// ```
#[derive(Clone, Default)]
pub struct Key<'a>(Repr<'a>);

#[derive(Clone, Default)]
enum Repr<'a> {
    #[default]
    Absent,
    Borrowed(&'a [u8]),
    Word([u8; 8]),
    V4([u8; 4]),
    V6([u8; 16]),
    Owned(Box<[u8]>),
}

/// A user's function that finds the key of a request.
pub(crate) type KeyFn<Req> = Tagged<dyn Fn(&Req) -> Key<'_> + Send + Sync>;

impl Key<'_> {
    /// No key.
    pub const NONE: Self = Self(Repr::Absent);

    /// The key's bytes, or `None` if there is no key.
    #[inline]
    pub fn bytes(&self) -> Option<&[u8]> {
        match &self.0 {
            Repr::Absent => None,
            Repr::Borrowed(bytes) => Some(bytes),
            Repr::Word(bytes) => Some(bytes),
            Repr::V4(bytes) => Some(bytes),
            Repr::V6(bytes) => Some(bytes),
            Repr::Owned(bytes) => Some(bytes),
        }
    }

    /// A copy that borrows nothing.
    pub fn to_static(&self) -> Key<'static> {
        self.bytes().map(<[u8]>::to_vec).into()
    }
}

impl PartialEq for Key<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.bytes() == other.bytes()
    }
}

impl Eq for Key<'_> {}

impl Hash for Key<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.bytes().hash(state);
    }
}

impl fmt::Debug for Key<'_> {
    /// Keys are often tokens or user names, so only the length is shown.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.bytes() {
            Some(bytes) => write!(f, "Key({} bytes)", bytes.len()),
            None => f.write_str("Key::NONE"),
        }
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Key<'a> {
    #[inline]
    fn from(bytes: &'a T) -> Self {
        Self(Repr::Borrowed(bytes.as_ref()))
    }
}

impl From<Vec<u8>> for Key<'_> {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Repr::Owned(bytes.into()))
    }
}

impl From<String> for Key<'_> {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl<'a> From<Cow<'a, str>> for Key<'a> {
    fn from(text: Cow<'a, str>) -> Self {
        match text {
            Cow::Borrowed(text) => text.into(),
            Cow::Owned(text) => text.into(),
        }
    }
}

impl From<IpAddr> for Key<'_> {
    #[inline]
    fn from(address: IpAddr) -> Self {
        Self(match address.to_canonical() {
            IpAddr::V4(address) => Repr::V4(address.octets()),
            IpAddr::V6(address) => Repr::V6(address.octets()),
        })
    }
}

impl<'a, T: Into<Key<'a>>> From<Option<T>> for Key<'a> {
    #[inline]
    fn from(key: Option<T>) -> Self {
        key.map_or(Self::NONE, Into::into)
    }
}

macro_rules! key_from_integers {
    ($($integer:ty),*) => {$(
        impl From<$integer> for Key<'_> {
            #[inline]
            fn from(number: $integer) -> Self {
                Self(Repr::Word((number as u64).to_le_bytes()))
            }
        }
    )*};
}

key_from_integers!(u16, u32, u64, usize, i32, i64);
