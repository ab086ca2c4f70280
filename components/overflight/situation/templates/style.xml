<qgis version="3.22.0" styleCategories="Symbology">
  <renderer-v2 type="categorizedSymbol" attr="{{ field }}">
    <categories>
    {%- for value in colours %}
      <category value="{{ value }}" label="{{ value }}" symbol="{{ loop.index0 }}" render="true"/>
    {%- endfor %}
    </categories>
    <symbols>
    {%- for colour in colours.values() %}
      <symbol name="{{ loop.index0 }}" type="{{ shape }}" alpha="{{ 0.6 if name == "water" else 1 }}">
        <layer class="Simple{{ shape | capitalize }}" enabled="1">
          <Option type="Map">
          {%- if shape == "line" %}
            <Option name="line_color" type="QString" value="{{ colour }}"/>
            <Option name="line_width" type="QString" value="0.9"/>
          {%- else %}
            <Option name="color" type="QString" value="{{ colour or "#FFFFFF" }}"/>
            <Option name="style" type="QString" value="{{ "solid" if colour else "no" }}"/>
            <Option name="outline_color" type="QString" value="#333333"/>
            <Option name="outline_style" type="QString" value="{{ "no" if name == "water" else "solid" }}"/>
            <Option name="outline_width" type="QString" value="0.15"/>
          {%- endif %}
          </Option>
        </layer>
      </symbol>
    {%- endfor %}
    </symbols>
  </renderer-v2>
</qgis>
