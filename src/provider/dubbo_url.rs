//! Providers as Dubbo's registries announce them.

use std::time::{Duration, SystemTime};

use url::Url;

use super::Description;
use crate::error::{ConfigError, ensure};

impl Description {
    /// Reads a Dubbo provider URL. The name is its `host:port`; `weight`, `warmup`, `timestamp`,
    /// `dubbo.tag` and `zone` take effect, and every parameter is there for rules to match.
    ///
    /// ```
    /// use tower_cluster::Description;
    ///
    /// let provider = Description::from_dubbo_url("tri://10.0.0.7:50051/shop.Cart?weight=50")?;
    /// assert_eq!(provider.name(), "10.0.0.7:50051");
    /// # Ok::<(), tower_cluster::ConfigError>(())
    /// ```
    pub fn from_dubbo_url(url: &str) -> Result<Self, ConfigError> {
        // The URL may hold a password, so errors do not repeat it.
        let url = Url::parse(url.trim())
            .map_err(|error| ConfigError::new(error).within("a provider's URL"))?;
        let Some((host, port)) = url.host_str().zip(url.port_or_known_default()) else {
            return Err(ConfigError::new(
                "a provider's URL must have a host and a port",
            ));
        };
        let mut description = Self::new(format!("{host}:{port}"));
        description.params.extend(url.query_pairs().into_owned());
        let number = |key: &str| {
            let parsed = description
                .params
                .get(key)
                .map(|text| text.parse::<i64>().map_err(|_| text));
            let message =
                |text| format!("{key} of {host}:{port} must be a whole number, not {text:?}");
            parsed
                .transpose()
                .map(|number| number.map(|n| n.max(0) as u64))
                .map_err(|text| ConfigError::new(message(text)))
        };
        let (weight, warm_up, started) = (
            number("weight")?.unwrap_or(100),
            number("warmup")?,
            number("timestamp")?,
        );
        ensure!(
            weight <= u32::MAX.into(),
            "weight of {host}:{port} must be at most {}",
            u32::MAX
        );
        description.weight = weight as u32;
        let started = started
            .filter(|&millis| millis > 0)
            .map(Duration::from_millis);
        description.started =
            started.and_then(|since_epoch| SystemTime::UNIX_EPOCH.checked_add(since_epoch));
        // Without a start time Dubbo gives the full weight at once.
        description.warm_up = warm_up
            .filter(|_| started.is_some())
            .map(Duration::from_millis);
        Ok(description
            .param("protocol", url.scheme())
            .param("path", url.path().trim_start_matches('/')))
    }
}
