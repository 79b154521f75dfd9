//! The one rule by which layers of settings combine: a higher layer's value replaces a lower one's,
//! and its list adds to the lower one's unless it says that it replaces it.

/// One setting in one layer. The default is "not given".
pub(crate) trait Setting: Clone + Default + PartialEq {
    /// Lays `upper` over this. Returns whether that hid something that this gave.
    fn overlay(&mut self, upper: &Self) -> bool;

    /// Stops hiding the layers below.
    fn give_way(&mut self);
}

impl<T: Clone + PartialEq> Setting for Option<T> {
    fn overlay(&mut self, upper: &Self) -> bool {
        let replaced = upper.clone().and_then(|value| self.replace(value));
        replaced.is_some() && replaced != *upper
    }

    fn give_way(&mut self) {
        *self = None;
    }
}

/// A setting whose items all apply, such as routes or limits.
#[derive(Clone, PartialEq)]
pub(crate) struct List<T> {
    pub(crate) items: Vec<T>,
    /// Whether the items below it, in lower layers, no longer apply.
    pub(crate) replaces: bool,
}

impl<T> List<T> {
    pub(crate) fn clear(&mut self) {
        (self.items, self.replaces) = (Vec::new(), true);
    }

    pub(super) fn replace_if_given(&mut self) {
        self.replaces |= !self.items.is_empty();
    }
}

impl<T> Default for List<T> {
    fn default() -> Self {
        Self {
            items: Vec::new(),
            replaces: false,
        }
    }
}

impl<T: Clone + PartialEq> Setting for List<T> {
    fn overlay(&mut self, upper: &Self) -> bool {
        let hides = upper.replaces && !self.items.is_empty();
        if upper.replaces {
            self.clear();
        }
        // An update that is made again and again must not grow the list.
        let is_new = |item: &&T| !self.items.contains(item);
        let added: Vec<_> = upper.items.iter().filter(is_new).cloned().collect();
        self.items.extend(added);
        hides
    }

    fn give_way(&mut self) {
        if self.replaces {
            *self = Self::default();
        }
    }
}

/// Gives a struct whose listed fields are [`Setting`]s the operations of a layer.
macro_rules! settings {
    ($name:ident { $($setting:ident),* $(,)? } $(and { $($other:ident),* })?) => {
        impl<Req> Default for $name<Req> {
            fn default() -> Self {
                Self { $($setting: Default::default(),)* $($($other: Default::default(),)*)? }
            }
        }

        impl<Req> Clone for $name<Req> {
            fn clone(&self) -> Self {
                Self { $($setting: self.$setting.clone(),)* $($($other: self.$other.clone(),)*)? }
            }
        }

        impl<Req> $name<Req> {
            /// Lays `upper` over this, and returns the names of the settings that it hid.
            pub(super) fn overlay(&mut self, upper: &Self) -> Vec<&'static str> {
                use $crate::policy::setting::Setting;
                let hidden = [$((stringify!($setting), self.$setting.overlay(&upper.$setting))),*];
                hidden.into_iter().filter_map(|(name, is)| is.then_some(name)).collect()
            }

            /// Stops hiding each setting that a lower layer has changed from `old` to `new`.
            pub(super) fn give_way(&mut self, old: &Self, new: &Self) {
                use $crate::policy::setting::Setting;
                $(if old.$setting != new.$setting { self.$setting.give_way() })*
            }
        }
    };
}
pub(super) use settings;
