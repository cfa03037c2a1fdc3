<?xml version="1.0" encoding="UTF-8"?>
<!-- By default TorchServe writes several lines for each request. -->
<Configuration>
  <Appenders><Console name="console"/></Appenders>
  <Loggers><Root level="error"><AppenderRef ref="console"/></Root></Loggers>
</Configuration>
