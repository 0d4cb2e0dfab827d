//! Cron as crontab reads it.
//!
//! A schedule keeps no memory of its firings. Its times follow from the clock alone, so a restart
//! can neither repeat nor lose one.

use croner::Cron;
use croner::parser::{CronParser, FixedTimeRule, Seconds, Year};
use jiff::tz::TimeZone;
use stoker_common::Timestamp;
use stoker_common::api::Scheduled;
use stoker_common::config::Config;
use stoker_common::document::{Invalid, ensure, nearest};

const EXAMPLE: &str = "write minute, hour, day, month and weekday, like `30 8 * * 1-5`";

const FIELDS: [&str; 5] =
    ["a minute (0-59)", "an hour (0-23)", "a day (1-31)", "a month (1-12)", "a weekday (0-7)"];

#[derive(Clone)]
pub(crate) struct Schedule {
    cron: Cron,
    zone: TimeZone,
    text: String,
}

/// Refuses a window or refresh whose `cron` or `timezone` cannot be read, or that never fires.
pub fn check_schedules(config: &Config) -> Result<(), Invalid> {
    for (name, pool) in &config.pools {
        let windows = pool.warm.iter().map(|it| ("warm", &it.cron, &it.timezone)).enumerate();
        let refreshes = pool.refresh.iter().map(|it| ("refresh", &it.cron, &it.timezone));
        for (index, (list, cron, timezone)) in windows.chain(refreshes.enumerate()) {
            Schedule::new(cron, timezone)
                .map_err(|it| it.under(format!("pools.{name}.{list}[{index}]")))?;
        }
    }
    Ok(())
}

impl Schedule {
    pub(crate) fn new(text: &str, timezone: &str) -> Result<Self, Invalid> {
        let zone = jiff::tz::db().get(timezone).ok().filter(|zone| !zone.is_unknown());
        let zone = zone.ok_or_else(|| {
            let known: Vec<_> = jiff::tz::db().available().map(|name| name.to_string()).collect();
            let guess = nearest(timezone, known.iter().map(String::as_str));
            let guess = guess.unwrap_or("Europe/Amsterdam");
            Invalid::new("timezone", format!("`{timezone}` is unknown; write it like `{guess}`"))
        })?;
        let fields = text.split_whitespace().count();
        let is_nickname = fields == 1 && text.trim().starts_with('@');
        ensure(fields == 5 || is_nickname, "cron", format!("has {fields} fields; {EXAMPLE}"))?;
        let parser = CronParser::builder()
            .seconds(Seconds::Disallowed)
            .year(Year::Disallowed)
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .build();
        let cron = parser.parse(text).map_err(|_| {
            let is_wrong = |&(place, word): &(usize, &str)| {
                let mut alone = ["*"; 5];
                alone[place] = word;
                parser.parse(&alone.join(" ")).is_err()
            };
            let wrong = text.split_whitespace().enumerate().find(is_wrong).filter(|_| !is_nickname);
            let what = wrong.map(|(place, word)| format!("`{word}` is not {}", FIELDS[place]));
            Invalid::new(
                "cron",
                format!("{}; {EXAMPLE}", what.as_deref().unwrap_or("cannot be read")),
            )
        })?;
        let schedule = Self { cron, zone, text: text.to_owned() };
        let fires = schedule.after(Timestamp::default()).is_some();
        ensure(fires, "cron", "names a day that does not exist, so it would never fire")?;
        Ok(schedule)
    }

    /// The first firing that is later than `time`.
    pub(crate) fn after(&self, time: Timestamp) -> Option<Timestamp> {
        let second = jiff::Timestamp::from_second((time.millis() / 1000).try_into().ok()?).ok()?;
        let next =
            self.cron.find_next_occurrence(&second.to_zoned_datetime(self.zone.clone()), false);
        let next = Timestamp::from_millis(next.ok()?.timestamp().as_millisecond().try_into().ok()?);
        Some(next).filter(|&next| next > time)
    }

    pub(crate) fn at(&self, firing: Timestamp) -> Scheduled {
        let instant = jiff::Timestamp::from_millisecond(firing.millis() as i64).unwrap_or_default();
        let local = instant.to_zoned_datetime(self.zone.clone());
        Scheduled {
            cron: self.text.clone(),
            timezone: self.zone.iana_name().unwrap_or("UTC").to_owned(),
            local_time: local.strftime("%a %Y-%m-%d %H:%M %Z").to_string(),
        }
    }
}
